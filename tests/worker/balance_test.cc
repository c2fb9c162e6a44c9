#include <algorithm>
#include <cmath>
#include <functional>

#include "gradcoord/worker/accumulator.h"
#include "worker/cluster.h"
#include "worker/noise.h"

namespace gradcoord::test {
namespace {

// Three ranks shard some partitions, and an engine that the test plays sums their gradients.
class ShardedJob {
 public:
  using Sums = std::vector<std::vector<float>>;
  static constexpr int kRanks = 3;
  static constexpr int kSize = 200;

  ShardedJob(Job& job, int partitions, const BalanceOptions& options = {})
      : rank_(job.rank()),
        layout_(Must(job.Declare(Shards(partitions, rank_)))),
        balance_(Must(layout_.CheckBalance(options))) {}

  static std::vector<Shard> Shards(int partitions, int rank) {
    std::vector<Shard> shards;
    shards.reserve(partitions);
    for (int i = 0; i < partitions; ++i) {
      shards.push_back({"p" + std::to_string(i), {kSize}, rank, kRanks});
    }
    return shards;
  }

  // It adds up to zero, as a softmax head's gradient does.
  static std::vector<float> Produced(int rank, size_t partition) {
    std::vector<float> values = Noise(kSize / 2, 1000 * partition + rank);
    for (int i = 0; i < kSize / 2; ++i) values.push_back(-values[i]);
    return values;
  }

  static std::vector<float> Sum(size_t partition, int ranks = kRanks) {
    std::vector<float> sum(kSize);
    for (int rank = 0; rank < ranks; ++rank) {
      std::ranges::transform(sum, Produced(rank, partition), sum.begin(), std::plus());
    }
    return sum;
  }

  absl::StatusOr<StepResult> Step(const std::function<void(Sums&)>& fault = [](Sums&) {}) {
    const std::vector<Shard>& shards = layout_.shards();
    Sums sums;
    for (size_t i = 0; i < shards.size(); ++i) {
      std::vector<float> produced = Produced(rank_, i);
      DieUnlessOk(balance_->Add(shards[i].name, ViewOf(produced)));
      sums.push_back(Sum(i));
    }
    fault(sums);
    std::vector<Gradient> gradients;
    for (size_t i = 0; i < shards.size(); ++i) {
      const auto own = std::span(sums[i]).subspan(FlatFirst(shards[i]), OwnedElements(shards[i]));
      gradients.push_back({shards[i].name, ViewOf(own)});
    }
    return layout_.FinishStep(gradients, {1, 1});
  }

  Balance& balance() { return *balance_; }

 private:
  int rank_;
  Layout layout_;
  std::shared_ptr<Balance> balance_;
};

void Multiply(std::vector<float>& values, float factor) {
  for (float& value : values) value *= factor;
}

TEST(Balance, NamesThePartitionTheRatioAndTheCauseOfEachFault) {
  Cluster().Run(3, [](Job& job) {
    ShardedJob sharded(job, 5);
    const auto fails = [&](const auto& fault, std::initializer_list<std::string> facts) {
      const absl::Status status = sharded.Step(fault).status();
      EXPECT_TRUE(Fails(status, ErrorKind::kBalance, facts));
      EXPECT_TRUE(IsOk(sharded.Step().status()));
      return Blamed(status);
    };
    const auto averaged = [](auto& sums) { Multiply(sums[1], 1.0F / 3); };
    EXPECT_EQ(fails(averaged, {"\"p1\"", "0.333 times", "averages"}), (std::vector{0, 1, 2}));
    fails([](auto& sums) { Multiply(sums[2], 0); }, {"\"p2\"", "ratio of 0", "zero_grad"});
    fails([](auto& sums) { Multiply(sums[2], 3); }, {"\"p2\"", "3 times", "twice"});
    fails([](auto& sums) { Multiply(sums[4], 1.001F); }, {"\"p4\""});
    fails([](auto& sums) { sums[0].swap(sums[3]); }, {"\"p0\"", "\"p3\"", "stale or another's"});
    fails([](auto& sums) { std::ranges::rotate(sums[0], sums[0].begin() + 67); }, {"\"p0\""});
    const auto left_out = [](auto& sums) { sums[3] = ShardedJob::Sum(3, 2); };
    EXPECT_EQ(fails(left_out, {"\"p3\"", "-1 times what rank 2"}), std::vector{2});
  });
}

TEST(Balance, InRotationCatchesAFaultWithinItsPeriodAndThenEveryTime) {
  Cluster().Run(3, [](Job& job) {
    // The longest period holds.
    ShardedJob sharded(job, 40, {.period = job.rank() == 1 ? 4 : 2});
    for (int step = 0; step < 3; ++step) {
      EXPECT_EQ(sharded.balance().Due().size(), 40U);
      Must(sharded.Step());
    }
    EXPECT_LT(sharded.balance().Due().size(), 30U);
    for (size_t partition = 0; partition < 40; ++partition) {
      const auto fault = [&](auto& sums) { Multiply(sums[partition], 0.5F); };
      int passed = 0;
      while (passed < 4 && sharded.Step(fault).ok()) ++passed;
      EXPECT_LT(passed, 4) << partition;
      EXPECT_FALSE(sharded.Step(fault).ok());
    }
  });
}

TEST(Balance, CanWarnBeOffSkipAStepOrLeaveOutWhatIsEdited) {
  Cluster().Run(3, [](Job& job) {
    const auto halved = [](auto& sums) { Multiply(sums[1], 0.5F); };
    ShardedJob warning(job, 2, {.check = BalanceCheck::kWarn});
    EXPECT_NE(Must(warning.Step(halved)).warning.find("\"p1\""), std::string::npos);
    EXPECT_EQ(Must(warning.Step(halved)).warning, "");
    EXPECT_TRUE(ShardedJob(job, 2, {.check = BalanceCheck::kOff}).Step(halved).ok());
    EXPECT_TRUE(ShardedJob(job, 2, {.paths = {{"p1", true}}}).Step(halved).ok());
    EXPECT_FALSE(ShardedJob(job, 2, {.paths = {{"p0", true}}}).Step(halved).ok());
    ShardedJob skipping(job, 2);
    if (job.rank() == 2) skipping.balance().Skip();
    EXPECT_TRUE(skipping.Step(halved).ok());
    EXPECT_FALSE(skipping.Step(halved).ok());
  });
}

TEST(Balance, LeavesAStepThatIsNotFiniteToSaySo) {
  Cluster().Run(3, [](Job& job) {
    ShardedJob sharded(job, 2);
    EXPECT_FALSE(Must(sharded.Step([](auto& sums) { sums[0][0] = NAN; })).finite);
    for (float dropped : {NAN, INFINITY}) {
      const TensorView view = ViewOf(std::span(&dropped, 1));
      if (job.rank() == 0) DieUnlessOk(sharded.balance().Add("p1", view));
      EXPECT_TRUE(Fails(sharded.Step().status(), ErrorKind::kBalance, {"\"p1\"", "not finite"}));
    }
  });
}

TEST(Balance, ASmallPartitionDoesNotHideBehindALargeOneOfItsSet) {
  std::string small = "bias";
  while (sketch::BalanceSetOf(small) != sketch::BalanceSetOf("weight")) small += "s";
  Cluster().Run(1, [&](Job& job) {
    Layout layout = Must(job.Declare({{"weight", {1 << 18}}, {small, {16}}}));
    const auto balance =
        Must(layout.CheckBalance({.paths = {{.name = "weight", .narrowest = DType::kBFloat16},
                                            {.name = small, .narrowest = DType::kBFloat16}}}));
    std::vector<float> weight = Noise(1 << 18, 1);
    std::vector<float> bias = Noise(16, 2);
    DieUnlessOk(balance->Add("weight", ViewOf(weight)));
    DieUnlessOk(balance->Add(small, ViewOf(bias)));
    const Gradient kept{"weight", ViewOf(weight)};
    EXPECT_TRUE(
        Fails(layout.FinishStep({&kept, 1}, {1, 1}).status(), ErrorKind::kBalance, {small}));
  });
}

TEST(Balance, ServesAnEarlierAccumulatorWhoseEmptyWindowsTakeNoTurn) {
  Cluster().Run(1, [](Job& job) {
    Layout layout = Must(job.Declare({{"w", {8}}}));
    Accumulator accumulator = Must(Accumulator::Create(layout, {.steps = 1}));
    const std::shared_ptr<Balance> balance = Must(layout.CheckBalance({.period = 2}));
    std::vector<float> w = Noise(8, 1);
    const NamedTensor gradient{"w", ViewOf(w)};
    EXPECT_TRUE(Fails(accumulator.Step({&gradient, 1}, {1, 1}).status(), ErrorKind::kBalance, {}));
    accumulator.Reset();
    size_t turns = 0;
    for (int step = 0; step < 3 + 8; ++step) {
      turns += balance->Due().size();
      DieUnlessOk(balance->Add("w", ViewOf(w)));
      Must(accumulator.Step({&gradient, 1}, {1, 1}));
      Must(accumulator.Flush());
    }
    EXPECT_EQ(turns, 3U + 4);
  });
}

// Rank 0 has one copy whole, and the others have half of a second each.
TEST(Balance, AReductionMaySumInPlaceAndCopiesMayBeSplitDifferently) {
  Cluster().Run(3, [](Job& job) {
    const int rank = job.rank();
    const Shard shard{"p0", {ShardedJob::kSize}, std::max(rank - 1, 0), rank == 0 ? 1 : 2, 2};
    const auto reduce = [&](std::span<const TensorView> local, std::span<const TensorView> shards) {
      const std::vector<float> sum = ShardedJob::Sum(0, 2);
      for (const TensorView& target : {local[0], shards[0]}) {
        std::copy_n(&sum[FlatFirst(shard)], target.size, static_cast<float*>(target.data));
      }
      return absl::OkStatus();
    };
    Accumulator accumulator = Must(
        Accumulator::Create(Must(job.Declare({shard})), {.steps = 1}, TensorReduction{{}, reduce}));
    std::vector<float> produced = ShardedJob::Produced(std::min(rank, 1), 0);
    const NamedTensor gradient{
        "p0", ViewOf(std::span(produced).subspan(FlatFirst(shard), OwnedElements(shard)))};
    EXPECT_TRUE(IsOk(accumulator.Step({&gradient, 1}, {1, 1}).status()));
  });
}

TEST(Balance, RefusesBadOptionsAndGradients) {
  Cluster().Run(1, [](Job& job) {
    Layout layout = Must(job.Declare({{"w", {2}}}));
    EXPECT_TRUE(Fails(layout.CheckBalance({.period = 3}).status(), ErrorKind::kArgument, {"is 3"}));
    EXPECT_TRUE(
        Fails(layout.CheckBalance({.paths = {{"v"}}}).status(), ErrorKind::kArgument, {"\"v\""}));
    const std::shared_ptr<Balance> balance = Must(layout.CheckBalance());
    std::vector<float> w = {1, 2};
    EXPECT_TRUE(Fails(balance->Add("v", ViewOf(w)), ErrorKind::kArgument, {"not declare"}));
    EXPECT_TRUE(Fails(balance->Add("w", ViewOf(w), 1), ErrorKind::kArgument, {"outside"}));
    EXPECT_TRUE(Fails(balance->Add("w", ViewOf(w), 0, 0), ErrorKind::kArgument, {"share"}));
  });
}

TEST(Balance, ChecksAnAccumulatorsReductionByDefault) {
  Cluster().Run(3, [](Job& job) {
    const Layout layout = Must(job.Declare(ShardedJob::Shards(1, job.rank())));
    for (const bool sync_on_last : {true, false}) {
      float factor = 1;
      const auto reduce = [&](auto /*local*/, std::span<const TensorView> shards) {
        std::vector<float> sum = ShardedJob::Sum(0);
        Multiply(sum, sync_on_last ? 2 * factor : factor);
        const Shard& shard = layout.shards()[0];
        std::copy_n(&sum[FlatFirst(shard)], OwnedElements(shard),
                    static_cast<float*>(shards[0].data));
        return absl::OkStatus();
      };
      Accumulator accumulator = Must(
          Accumulator::Create(layout, {.steps = 2},
                              TensorReduction{{{"p0", ShardedJob::kSize}}, reduce, sync_on_last}));
      std::vector<float> produced = ShardedJob::Produced(job.rank(), 0);
      const NamedTensor gradient{"p0", ViewOf(produced)};
      const auto window = [&] {
        Must(accumulator.Step({&gradient, 1}, {1, 1}));
        return accumulator.Step({&gradient, 1}, {1, 1}).status();
      };
      EXPECT_TRUE(IsOk(window()));
      factor = 1.0F / 3;
      EXPECT_TRUE(Fails(window(), ErrorKind::kBalance, {"\"p0\"", "0.333 times"}));
      EXPECT_TRUE(Fails(accumulator.Flush().status(), ErrorKind::kBalance, {"0.333 times"}));
      accumulator.Reset();
      factor = 1;
      EXPECT_TRUE(IsOk(window()));
    }
  });
}

}  // namespace
}  // namespace gradcoord::test
