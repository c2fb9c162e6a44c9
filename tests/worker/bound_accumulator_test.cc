// An accumulator that is bound to a layout.

#include <cmath>
#include <random>
#include <stdexcept>
#include <thread>

#include "worker/tensors.h"

namespace gradcoord::test {
namespace {

// A tensor engine for tiny tensors: it sums "w" over `engine`, and keeps this rank's shard.
TensorReduction SumOver(Group& engine, const Shard& shard, bool sync_on_last, int& calls) {
  const auto reduce = [&engine, shard, &calls](std::span<const TensorView> local,
                                               std::span<const TensorView> shards) {
    ++calls;
    const auto* own = static_cast<const float*>(local[0].data);
    const auto sums =
        engine.AllReduce(std::vector<double>(own, own + local[0].size), Reduction::kSum);
    for (int64_t i = 0; sums.ok() && i < OwnedElements(shard); ++i) {
      static_cast<float*>(shards[0].data)[i] = (*sums)[shard.shard_rank * Slots(shard) + i];
    }
    return sums.status();
  };
  return {{{"w", TotalElements(shard)}}, reduce, sync_on_last};
}

TEST(BoundAccumulator, AnySplitOverRanksAndMicrobatchesGivesTheWholeBatchsStep) {
  // Token t has the loss t + 1 and this gradient. Small integers keep every sum exact.
  constexpr int kTokens = 11;
  const auto slope = [](int token, int element) {
    return static_cast<float>((token * 7 + element * 3) % 11 - 3);
  };
  const auto microbatch = [&](const std::vector<int>& owners, int own, LocalLoss& loss) {
    Floats gradient(5);
    for (int token = 0; token < kTokens; ++token) {
      if (owners[token] != own) continue;
      for (int i = 0; i < 5; ++i) gradient[i] += slope(token, i);
      loss = {loss.loss_sum + token + 1, loss.weight + 1, loss.count + 1};
    }
    return gradient;
  };
  Accumulator alone = Must(Accumulator::Create({{"w", 5}}, {.steps = 1}));
  LocalLoss whole_loss;
  const Floats whole_gradient = microbatch(std::vector<int>(kTokens), 0, whole_loss);
  const WindowResult whole = Finished(Feed(alone, whole_gradient, whole_loss));
  ASSERT_TRUE(whole.clipped);
  ASSERT_EQ(whole.loss, 6);

  Cluster cluster;
  for (const int world : {1, 2, 3, 4}) {
    cluster.Run(world, [&](Job& job) {
      const Shard shard{"w", {5}, job.rank(), world};
      Layout layout = Must(job.Declare({shard, {.name = "f", .replicas = world, .frozen = true}}));
      for (const int steps : {1, 2, 5}) {
        for (const bool sync_on_last : {true, false}) {
          std::mt19937 random(world * 10 + steps);
          std::vector<int> owners(kTokens);
          for (int& owner : owners) owner = static_cast<int>(random() % (world * steps));
          int calls = 0;
          Accumulator accumulator = Must(Accumulator::Create(
              layout, {.steps = steps}, SumOver(job, shard, sync_on_last, calls)));
          Stepped last;
          for (int i = 0; i < 2 * steps; ++i) {  // The second window finds stale buffers.
            LocalLoss loss;
            const Floats gradient = microbatch(owners, job.rank() * steps + i % steps, loss);
            last = Feed(accumulator, gradient, loss);
          }
          const WindowResult result = Finished(last);
          EXPECT_EQ(calls, sync_on_last ? 2 : 2 * steps);
          EXPECT_EQ(result.norm, whole.norm);
          EXPECT_EQ(result.loss, whole.loss);
          EXPECT_EQ(result.count, kTokens);
          EXPECT_EQ(result.microbatches, world * steps);
          const Floats expected = Elements(whole);
          const auto begin = expected.begin() + std::min<int64_t>(5, job.rank() * Slots(shard));
          EXPECT_EQ(Elements(result), Floats(begin, begin + OwnedElements(shard)));
        }
      }
    });
  }
}

TEST(BoundAccumulator, ARankWithNoMicrobatchStillTakesPartInAFlush) {
  Cluster().Run(2, [](Job& job) {
    const Shard shard{.name = "w", .shape = {1}, .replicas = 2};
    int calls = 0;
    Accumulator accumulator = Must(Accumulator::Create(Must(job.Declare({shard})), Unclipped(4),
                                                       SumOver(job, shard, true, calls)));
    if (job.rank() == 0) Must(Feed(accumulator, {6}, {4, 2}));
    const WindowResult result = Finished(accumulator.Flush());
    EXPECT_FALSE(Must(accumulator.Flush()));
    EXPECT_EQ(Elements(result), Floats{3});  // The empty window left it alone.
    EXPECT_EQ(accumulator.stats().updates, 1);
  });
}

TEST(BoundAccumulator, AtWeightZeroBackwardRunsOnAZeroAndWhatTheEngineDeliversIsAdded) {
  Cluster().Run(2, [](Job& job) {
    AccumulatorOptions options = Unclipped(1);
    options.settings.loss_scale = 4;
    Accumulator accumulator =
        Must(Accumulator::Create(Must(job.Declare({{"w", {2}, job.rank(), 2}})), options));
    Floats delivered(1);
    const NamedTensor tensor{"w", ViewOf(delivered)};
    const auto backward = [&](double seed) -> absl::StatusOr<std::span<const NamedTensor>> {
      EXPECT_EQ(seed, job.rank() == 0 ? 4 : 0);
      delivered[0] =
          Must(job.AllReduce(std::vector{6 * seed, 8 * seed}, Reduction::kSum))[job.rank()];
      return std::span(&tensor, 1);
    };
    const BackwardResult result =
        Must(accumulator.BackwardSum(job.rank() == 0 ? LocalLoss{6, 2} : LocalLoss{}, backward));
    EXPECT_TRUE(result.ran);
    EXPECT_EQ(result.mean.has_value(), job.rank() == 0);
    EXPECT_EQ(Elements(Finished(result.window)), Floats{3.0F + job.rank()});
  });
}

TEST(BoundAccumulator, OneRanksRefusedMicrobatchFailsAllAndNoWindowIsLost) {
  Cluster().Run(2, [](Job& job) {
    Accumulator accumulator =
        Must(Accumulator::Create(Must(job.Declare({{"w", {2}, job.rank(), 2}})), Unclipped(2)));
    Must(Feed(accumulator, {1}));
    const absl::Status status = Feed(accumulator, Floats(1 + job.rank(), 7)).status();
    EXPECT_TRUE(Fails(status, ErrorKind::kArgument, {"has 2 elements; expected 1"}));
    EXPECT_EQ(Blamed(status), std::vector{1});
    EXPECT_EQ(accumulator.microbatches(), 2 - job.rank());
    const WindowResult result =
        Finished(job.rank() == 0 ? accumulator.Flush() : Feed(accumulator, {7}));
    EXPECT_EQ(Elements(result), Floats{2});
  });
}

TEST(BoundAccumulator, AVetoEndsTheWindowAsAGradientThatIsNotFiniteDoes) {
  Cluster().Run(2, [](Job& job) {
    Layout layout = Must(job.Declare({{"w", {2}, job.rank(), 2}}));
    Accumulator accumulator = Must(Accumulator::Create(layout, Unclipped(1)));
    if (job.rank() == 1) layout.VetoNextStep();
    const WindowResult vetoed = Finished(Feed(accumulator, {100}));
    EXPECT_FALSE(vetoed.finite);
    EXPECT_EQ(vetoed.vetoed_by, std::vector{1});
    EXPECT_EQ(Elements(vetoed), Floats{100});

    EXPECT_EQ(Elements(Finished(Feed(accumulator, {6.0F + 2 * job.rank()}))),
              Floats{3.0F + job.rank()});
    EXPECT_EQ(accumulator.stats().updates, 2);
    EXPECT_EQ(accumulator.stats().mean_norm, 5);
  });
}

TEST(BoundAccumulator, AFailedReductionReachesEveryRankAndCanBeRepeated) {
  Cluster().Run(2, [](Job& job) {
    bool broken = job.rank() == 1;
    const auto reduce = [&](std::span<const TensorView> local, std::span<const TensorView> shards) {
      *static_cast<float*>(shards[0].data) = broken ? -1 : *static_cast<float*>(local[0].data);
      return std::exchange(broken, false) ? absl::InternalError("link down") : absl::OkStatus();
    };
    Accumulator accumulator =
        Must(Accumulator::Create(Must(job.Declare({{"w", {2}, job.rank(), 2}})), Unclipped(1),
                                 TensorReduction{.reduce = reduce}));
    EXPECT_TRUE(
        Fails(Feed(accumulator, {8}).status(), ErrorKind::kArgument, {"rank 1", "link down"}));
    EXPECT_TRUE(Fails(Feed(accumulator, {8}).status(), ErrorKind::kArgument, {"window is full"}));
    EXPECT_EQ(Elements(Finished(accumulator.Flush())), Floats{4});
  });
}

TEST(BoundAccumulator, AfterARefusalRanksGoOnWithANewEngineAndNoWindowIsLost) {
  // The engine is a second job, in which a rank really blocks until its peer comes or it is closed.
  Cluster cluster;
  const JobOptions engines[] = {cluster.NewJob(2), cluster.NewJob(2)};
  const JobOptions training = cluster.NewJob(2);
  const auto run = [&](int rank) {
    const auto connect = [&](JobOptions options) {
      options.rank = rank;
      return Must(Connect(std::move(options)));
    };
    std::optional<Job> engine = connect(engines[0]);
    JobOptions options = training;
    options.on_failure = [&](const Error&) { engine->Close(); };
    Job job = connect(options);
    const Shard shard{"w", {2}, rank, 2};
    int calls = 0;
    Accumulator accumulator = Must(Accumulator::Create(Must(job.Declare({shard})), Unclipped(2),
                                                       SumOver(*engine, shard, true, calls)));

    Must(Feed(accumulator, {1, 2}));
    const absl::Status status = Feed(accumulator, rank == 0 ? Floats{3, 4} : Floats{3}).status();
    EXPECT_TRUE(Fails(status, ErrorKind::kArgument, {"has 1 element; expected 2"}));
    EXPECT_EQ(Blamed(status), std::vector{1});
    engine.emplace(connect(engines[1]));
    const WindowResult result =
        Finished(rank == 0 ? accumulator.Flush() : Feed(accumulator, {3, 4}));
    EXPECT_EQ(Elements(result), Floats{2.0F + rank});
  };
  const std::jthread other(run, 1);
  run(0);
}

TEST(BoundAccumulator, ABackwardThatThrowsOnOneRankReachesTheOthers) {
  Cluster().Run(2, [](Job& job) {
    Accumulator accumulator =
        Must(Accumulator::Create(Must(job.Declare({{"w", {2}, job.rank(), 2}})), Unclipped(1)));
    const auto raise = [](double) -> absl::StatusOr<std::span<const NamedTensor>> {
      throw std::runtime_error("no memory");
    };
    if (job.rank() == 0) {
      EXPECT_TRUE(Fails(Feed(accumulator, {1}).status(), ErrorKind::kArgument,
                        {"rank 1", "backward failed: no memory"}));
    } else {
      EXPECT_THROW(accumulator.BackwardSum({1, 1}, raise).IgnoreError(), std::runtime_error);
    }
  });
}

TEST(BoundAccumulator, AWeightlessMicrobatchsLossCountsAsItDoesInTheWholeBatch) {
  // As with label smoothing, for a label whose class weighs nothing.
  Cluster().Run(1, [](Job& job) {
    Accumulator accumulator =
        Must(Accumulator::Create(Must(job.Declare({{"w", {1}}})), Unclipped(3)));
    Must(Feed(accumulator, {1}, {1, 0}));
    Must(Feed(accumulator, {0}, {NAN, 0}));
    const WindowResult result = Finished(Feed(accumulator, {5}, {5, 2}));
    EXPECT_EQ(result.loss, 3);
    EXPECT_EQ(Elements(result), Floats{3});
  });
}

TEST(BoundAccumulator, ByStepsDividesByEachRanksMicrobatchesWhichMustAgree) {
  Cluster().Run(2, [](Job& job) {
    Accumulator accumulator = Must(Accumulator::Create(
        Must(job.Declare({{"w", {2}, job.rank(), 2}})), Unclipped(4, Normalize::kSteps)));
    for (int i = 0; i < 2; ++i) Must(Feed(accumulator, {1}));
    EXPECT_EQ(Elements(Finished(accumulator.Flush())), Floats{1});
    for (int i = 0; i <= job.rank(); ++i) Must(Feed(accumulator, {1}));
    EXPECT_TRUE(Fails(accumulator.Flush().status(), ErrorKind::kOrder, {"divisor=1", "divisor=2"}));
  });
}

TEST(BoundAccumulator, NumbersItsStepsSoThatARankWhichIsBehindIsCaught) {
  Cluster().Run(2, [](Job& job) {
    const Layout layout = Must(job.Declare({{"w", {2}, job.rank(), 2}}));
    const AccumulatorOptions options{.steps = 1};
    Accumulator accumulator = Must(Accumulator::Create(layout, options));
    Finished(Feed(accumulator, {1}));
    if (job.rank() == 1) accumulator = Must(Accumulator::Create(layout, options));
    EXPECT_TRUE(Fails(Feed(accumulator, {1}).status(), ErrorKind::kOrder, {"step=2", "step=1"}));
  });
}

}  // namespace
}  // namespace gradcoord::test
