#include <bit>
#include <cmath>
#include <random>

#include "gradcoord/client/fetch_status.h"
#include "support/rational.h"
#include "worker/cluster.h"

namespace gradcoord::test {
namespace {

using Floats = std::vector<float>;

TensorView Halves(std::vector<uint16_t>& bits) {
  return {bits.data(), std::ssize(bits), DType::kFloat16};
}

// Whole tensors, and a random way to spread them over a job.
struct Spread {
  struct Piece {
    Shard shard;
    size_t tensor;
    int64_t begin;
  };

  Spread(const std::vector<Floats>& tensors, std::mt19937& random)
      : pieces(std::uniform_int_distribution(1, 6)(random)) {
    const auto pick = [&](int low, int high) {
      return std::uniform_int_distribution(low, high)(random);
    };
    for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      std::shuffle(pieces.begin(), pieces.end(), random);
      // Each copy has its own shard_world.
      std::vector<int> worlds;
      for (int free = static_cast<int>(pieces.size());
           free > 0 && (worlds.empty() || pick(0, 3) > 0);) {
        free -= worlds.emplace_back(pick(1, free));
      }
      auto holder = pieces.begin();
      for (const int world : worlds) {
        for (int index = 0, begin = 0; index < world; ++index) {
          const Shard shard{"t" + std::to_string(tensor),
                            {std::ssize(tensors[tensor])},
                            index,
                            world,
                            static_cast<int>(worlds.size())};
          (holder++)->push_back({shard, tensor, begin});
          begin += static_cast<int>(OwnedElements(shard));
        }
      }
    }
  }

  std::vector<std::vector<Piece>> pieces;  // By rank.
};

TEST(Clip, UnderRandomLayoutsGivesTheSameBitsWithinTwoUlp) {
  std::mt19937 random(1 + GTEST_FLAG_GET(random_seed));
  std::vector<Floats> tensors = {Floats(1), Floats(0), Floats(37), Floats(5000), Floats(1025)};
  Rational squares;
  for (Floats& tensor : tensors) {
    for (float& value : tensor) {
      value = std::ldexp(std::normal_distribution<float>()(random),
                         static_cast<int>(random() % 60) - 40);
      squares += Rational(value) * value;
    }
  }
  const Rational norm = Sqrt(squares);

  Cluster cluster;
  std::optional<double> first_norm;
  for (int trial = 0; trial < 25; ++trial) {
    const Spread spread(tensors, random);
    std::vector<double> norms(spread.pieces.size());
    cluster.Run(static_cast<int>(spread.pieces.size()), [&](Job& job) {
      const std::vector<Spread::Piece>& pieces = spread.pieces[job.rank()];
      std::vector<Shard> shards;
      std::vector<Floats> buffers;
      std::vector<Gradient> gradients;
      for (const auto& [shard, tensor, begin] : pieces) {
        shards.push_back(shard);
        buffers.emplace_back(Slots(shard), NAN);
        std::copy_n(tensors[tensor].begin() + begin, OwnedElements(shard), buffers.back().begin());
        gradients.push_back({shard.name, ViewOf(buffers.back())});
      }
      Layout layout = Must(job.Declare(shards));
      norms[job.rank()] = Must(layout.Clip(gradients, {.max_norm = 3, .epsilon = 0})).norm;
      for (size_t i = 0; i < pieces.size(); ++i) {
        const int64_t owned = OwnedElements(shards[i]);
        for (int64_t at = 0; at < owned; at += 41) {
          const Rational exact =
              Rational(tensors[pieces[i].tensor][pieces[i].begin + at]) * 3 / norm;
          EXPECT_TRUE(WithinUlps(buffers[i][at], exact, 2, {23, 127}));
        }
        EXPECT_EQ(Floats(buffers[i].begin() + owned, buffers[i].end()),
                  Floats(buffers[i].size() - owned));
      }
    });
    if (!first_norm) first_norm = norms[0];
    EXPECT_EQ(norms, std::vector(norms.size(), *first_norm)) << "trial " << trial;
    EXPECT_TRUE(WithinUlps(norms[0], norm, 2));
  }
}

TEST(FinishStep, IsOneRound) {
  Cluster cluster;
  const JobOptions options = cluster.NewJob(2);
  Cluster::Run(options, [&](Job& job) {
    Layout layout = Must(job.Declare({{.name = "w", .shape = {1}, .replicas = 2}}));
    Floats w = {1};
    const Gradient gradient{"w", ViewOf(w)};
    for (int step = 0; step < 5; ++step) Must(layout.FinishStep({&gradient, 1}, {1, 1, 1}));
    const v1::StatusReply status = Must(client::FetchStatus(options));
    EXPECT_EQ(status.jobs(0).groups(0).rounds(), 1U + 5U);
    EXPECT_TRUE(IsOk(job.Barrier()));
  });
}

TEST(FinishStep, SumsOfFourAndSixOverOneAndThreeTokensGiveTwoAndAHalf) {
  Cluster().Run(2, [](Job& job) {
    Layout layout = Must(job.Declare({}));
    const int64_t large = (int64_t{1} << 60) + 1;
    const StepResult result =
        Must(layout.FinishStep({}, job.rank() == 0 ? LocalLoss{4, 1, large} : LocalLoss{6, 3, 2}));
    EXPECT_EQ(result.loss, 2.5);
    EXPECT_EQ(result.weight, 4);
    EXPECT_EQ(result.count, large + 2);
  });
}

TEST(FinishStep, CountsThatOverflowOrDoNotDivideAreRefused) {
  Cluster().Run(2, [](Job& job) {
    Layout layout = Must(job.Declare({}));
    EXPECT_TRUE(
        Fails(layout.FinishStep({}, {1, 1, INT64_MAX}).status(), ErrorKind::kArgument, {"2^63"}));
    EXPECT_TRUE(Fails(layout.FinishStep({}, {1, 1, job.rank()}, {.loss_replicas = 2}).status(),
                      ErrorKind::kArgument, {"loss_replicas=2"}));
  });
}

TEST(Veto, StopsOneStepOnEveryRankAndNamesWhoCastIt) {
  Cluster().Run(3, [](Job& job) {
    Layout layout = Must(job.Declare({{.name = "w", .shape = {1}, .replicas = 3}}));
    Floats w = {8};
    const Gradient gradient{"w", ViewOf(w)};
    if (job.rank() != 1) layout.VetoNextStep();
    const StepResult vetoed = Must(layout.FinishStep({&gradient, 1}, {4, 2}));
    EXPECT_EQ(vetoed.vetoed_by, (std::vector{0, 2}));
    EXPECT_FALSE(vetoed.finite);
    EXPECT_TRUE(vetoed.nonfinite_ranks.empty());
    EXPECT_EQ(w, Floats{8});

    const StepResult next = Must(layout.Clip({&gradient, 1}, {.max_norm = 2, .epsilon = 0}));
    EXPECT_TRUE(next.finite && next.vetoed_by.empty());
    EXPECT_EQ(w, Floats{2});
  });
}

TEST(ShareLoss, CountsEachSetOnceAndChecksOnlyTheFirstStepsThatHaveWeight) {
  Cluster cluster;
  const JobOptions options = cluster.NewJob(3);
  Cluster::Run(options, [&](Job& job) {
    Layout layout = Must(job.Declare({}));
    layout.ShareLoss({.first = job.rank() == 2 ? 2 : 0});
    Must(layout.FinishStep({}, {}));
    for (int step = 0; step < 5; ++step) {
      const StepResult result =
          Must(layout.FinishStep({}, job.rank() == 2 ? LocalLoss{6, 3, 2} : LocalLoss{4, 1, 1}));
      EXPECT_EQ(std::tuple(result.loss, result.weight, result.count), std::tuple(2.5, 4, 3));
    }
    const v1::StatusReply status = Must(client::FetchStatus(options));
    EXPECT_EQ(status.jobs(0).groups(0).rounds(), 1U + 6U + 4U);
    EXPECT_TRUE(IsOk(job.Barrier()));
  });
}

TEST(ShareLoss, NamesTheRankWhoseLossDiffersAndWritesNothing) {
  Cluster().Run(3, [](Job& job) {
    Layout layout = Must(job.Declare({{.name = "w", .shape = {1}, .replicas = 3}}));
    layout.ShareLoss({});
    Floats w = {8};
    const Gradient gradient{"w", ViewOf(w)};
    const absl::Status status =
        layout.FinishStep({&gradient, 1}, {job.rank() == 1 ? 5.0 : 4.0, 2}).status();
    EXPECT_TRUE(Fails(status, ErrorKind::kLayout, {"[5, 2, 0] here and [4, 2, 0] there"}));
    EXPECT_EQ(Blamed(status), std::vector{1});
    EXPECT_EQ(w, Floats{8});
    EXPECT_EQ(Must(layout.FinishStep({&gradient, 1}, {4, 2})).loss, 2);
  });
}

TEST(ShareLoss, RefusesSetsThatWouldLoseALossOrCountItTwice) {
  Cluster().Run(2, [](Job& job) {
    Layout layout = Must(job.Declare({}));
    for (const int first : {1 - job.rank(), 2, -1}) {
      layout.ShareLoss({.first = first});
      EXPECT_TRUE(Fails(layout.FinishStep({}, {1, 1}).status(), ErrorKind::kLayout, {"itself"}));
    }
    layout.ShareLoss({});
    EXPECT_TRUE(Fails(layout.FinishStep({}, {1, 1}, {.loss_replicas = 2}).status(),
                      ErrorKind::kArgument, {"loss_replicas must be 1"}));
  });
}

TEST(FinishStep, UnscalesFloat16IntoOutAndLeavesTheSourceAlone) {
  Cluster().Run(1, [](Job& job) {
    Layout layout = Must(job.Declare({{.name = "w", .shape = {2}}}));
    const std::vector<uint16_t> original = {0x0001, 0x3c00};  // 2^-24 and 1.
    std::vector<uint16_t> w = original;
    Gradient gradient{"w", Halves(w)};
    const StepSettings settings{.loss_scale = 1024};
    EXPECT_TRUE(Fails(layout.FinishStep({&gradient, 1}, {1, 1}, settings).status(),
                      ErrorKind::kArgument, {"float16", "`out`"}));
    Floats out(2);
    gradient.out = ViewOf(out);
    Must(layout.FinishStep({&gradient, 1}, {1, 1}, settings));
    EXPECT_EQ(out, (Floats{0x1p-34F, 0x1p-10F}));
    EXPECT_EQ(w, original);
  });
}

TEST(Measure, WritesNothingNotEvenPadding) {
  Cluster().Run(2, [](Job& job) {
    Layout layout = Must(job.Declare({{"w", {3}, job.rank(), 2}}));
    const Floats original = job.rank() == 0 ? Floats{20, 40} : Floats{-40, 99};
    Floats w = original;
    const Gradient gradient{"w", ViewOf(w)};
    const StepResult result = Must(layout.Measure({&gradient, 1}, {.max_norm = 1.0 + job.rank()}));
    EXPECT_EQ(result.norm, 60);
    EXPECT_EQ(result.maximum, 40);
    EXPECT_FALSE(result.clipped);
    EXPECT_EQ(w, original);
  });
}

TEST(Clip, ABadSecondBufferOnOneRankLeavesEveryGradientUnchanged) {
  Cluster().Run(2, [](Job& job) {
    const std::string own = "b" + std::to_string(job.rank());
    Layout layout = Must(job.Declare({{"a", {4}, job.rank(), 2}, {own, {2}}}));
    Floats a = {30, 40};
    Floats b = {5, 6, 7};
    std::vector<uint16_t> halves(2);
    const TensorView good{b.data(), 2};
    const std::vector<std::pair<Gradient, std::string>> mistakes = {
        {{own, ViewOf(b)}, "has 3 elements; expected 2"},
        {{own, {nullptr, 2}}, "null pointer"},
        {{own, {b.data(), 2, DType::kFloat32, {DeviceType::kCuda, 99}}}, "cannot use a GPU"},
        {{own, good, TensorView{b.data() + 1, 2}}, "overlap"},
        {{own, good, Halves(halves)}, "must be float32 or float64"},
        {{"a", good}, "given twice"}};
    for (const auto& [mistake, fact] : mistakes) {
      const Gradient gradients[] = {{"a", ViewOf(a)},
                                    job.rank() == 1 ? mistake : Gradient{own, good}};
      const absl::Status status = layout.Clip(gradients).status();
      EXPECT_TRUE(Fails(status, ErrorKind::kArgument, {fact}));
      EXPECT_EQ(Blamed(status), std::vector{1});
      EXPECT_EQ(a, (Floats{30, 40}));
      EXPECT_EQ(b, (Floats{5, 6, 7}));
    }
  });
}

TEST(Clip, InAGroupNamesNonFiniteRanksAsTheJobNumbersThem) {
  Cluster().Run(3, [](Job& job) {
    if (job.rank() == 0) return;
    Layout layout = Must(Must(job.OpenGroup("g", {1, 2})).Declare({{"w", {2}, job.rank() - 1, 2}}));
    Floats w = {job.rank() == 2 ? NAN : 100.0F};
    const Floats original = w;
    const Gradient gradient{"w", ViewOf(w)};
    const StepResult result = Must(layout.Clip({&gradient, 1}));
    EXPECT_FALSE(result.finite || result.clipped);
    EXPECT_TRUE(std::isnan(result.norm));
    EXPECT_EQ(result.nonfinite_ranks, std::vector{2});
    EXPECT_EQ(result.nonfinite_partition, "w");
    EXPECT_EQ(std::bit_cast<uint32_t>(w[0]), std::bit_cast<uint32_t>(original[0]));
  });
}

TEST(Declare, TooLargeForOneMessageFailsAllAndTheJobGoesOn) {
  Cluster().Run(2, [](Job& job) {
    std::vector<Shard> shards(job.rank() == 0 ? 5000 : 0);
    for (size_t i = 0; i < shards.size(); ++i) {
      shards[i].name = std::string(1000, 'x') + std::to_string(i);
    }
    EXPECT_TRUE(Fails(job.Declare(shards).status(), ErrorKind::kLayout, {"rank 0", "4194304"}));
    EXPECT_TRUE(IsOk(job.Barrier()));
  });
}

}  // namespace
}  // namespace gradcoord::test
