// Where a NaN first appeared, and the check on the order of an engine's collectives.

#include <cmath>

#include "gradcoord/worker/collective_order.h"
#include "worker/tensors.h"

namespace gradcoord::test {
namespace {

using Place = Origin::Place;

void ExpectOrigin(const StepResult& result, const Origin& expected) {
  ASSERT_TRUE(result.origin.has_value());
  EXPECT_EQ(result.origin->ranks, expected.ranks);
  EXPECT_EQ(result.origin->microbatch, expected.microbatch);
  EXPECT_EQ(result.origin->parameter, expected.parameter);
  EXPECT_EQ(result.origin->place, expected.place);
}

// Each of three ranks has one element of "a" and of "b", and finds `value` in the second.
class SpreadNan {
 public:
  explicit SpreadNan(Job& job)
      : layout(Must(job.Declare({{"a", {3}, job.rank(), 3}, {"b", {3}, job.rank(), 3}}))) {}

  StepResult Step(float value = NAN, double loss = 1) {
    Floats a = {0}, b = {value};
    const std::vector<Gradient> gradients = {{"a", ViewOf(a)}, {"b", ViewOf(b)}};
    return Must(layout.FinishStep(gradients, {loss, 1}));
  }

  Layout layout;
};

TEST(Origin, WithNoNotesItIsTheLossOrElseThoseThatHoldIt) {
  Cluster().Run(3, [](Job& job) {
    SpreadNan nan(job);
    ExpectOrigin(nan.Step(job.rank() > 0 ? NAN : 0), {{1, 2}, {}, "b", Place::kAfterSum});
    ExpectOrigin(nan.Step(NAN, job.rank() == 2 ? INFINITY : 1), {{2}, {}, "", Place::kLoss});
    EXPECT_FALSE(nan.Step(0).origin);
  });
}

TEST(Origin, BalanceFindsTheRankMicrobatchAndParameterBeforeTheSumAndForgetsThem) {
  Cluster().Run(3, [](Job& job) {
    SpreadNan nan(job);
    const std::shared_ptr<Balance> balance = Must(nan.layout.CheckBalance({}));
    const auto backward = [&](const std::vector<int>& bad_from) {  // A microbatch for each rank.
      for (int microbatch = 0; microbatch < 3; ++microbatch) {
        nan.layout.origin_search()->Enter(microbatch);
        Floats values = {0, microbatch >= bad_from[job.rank()] ? NAN : 0, 0};
        for (const char* name : {"b", "a"}) DieUnlessOk(balance->Add(name, ViewOf(values)));
      }
    };
    backward({2, 3, 1});
    ExpectOrigin(nan.Step(), {{0, 2}, 1, "b", Place::kGradient});
    backward({3, 2, 3});
    ExpectOrigin(nan.Step(), {{1}, 2, "b", Place::kGradient});
    backward({3, 3, 3});
    EXPECT_FALSE(nan.Step(0).origin);
  });
}

TEST(Origin, BalanceTellsAnInfinityFromSquaresThatOverflowAndLooksInShardsThatAreNotDue) {
  Cluster().Run(3, [](Job& job) {
    SpreadNan nan(job);
    for (const bool is_due : {true, false}) {
      const auto balance =
          Must(nan.layout.CheckBalance({.paths = {{.name = "b", .edited = !is_due}}}));
      std::vector<double> huge = {1e200, 0, 0};
      Floats values = {0, 0, job.rank() == 1 ? INFINITY : 0};
      nan.layout.origin_search()->Enter(0);
      for (const char* name : {"a", "b"}) DieUnlessOk(balance->Add(name, ViewOf(huge)));
      nan.layout.origin_search()->Enter(1);
      DieUnlessOk(balance->Add("b", ViewOf(values)));
      ExpectOrigin(nan.Step(), {{1}, 1, "b", Place::kGradient});
    }
  });
}

TEST(Origin, InAPipelineTheStageThatPassedItOnExplainsTheOthers) {
  Cluster().Run(3, [](Job& job) {
    SpreadNan nan(job);
    OriginSearch& search = *nan.layout.origin_search();
    const int stage = job.rank();
    // Forward from stage 1, through the loss, and back to every stage.
    search.Enter(4, stage, 3);
    search.NoteGradient("a");
    if (stage >= 1) search.NoteActivations(4, stage);
    if (stage == 2) search.NoteLoss(4);
    ExpectOrigin(nan.Step(NAN, stage == 2 ? NAN : 0), {{1}, 4, "a", Place::kActivations});

    // From the loss.
    search.Enter(2, stage, 3);
    search.NoteGradient("a");
    if (stage == 2) search.NoteLoss(2);
    ExpectOrigin(nan.Step(NAN, stage == 2 ? NAN : 0), {{2}, 2, "a", Place::kLoss});

    // Backward from stage 1.
    search.Enter(3, stage, 3);
    if (stage <= 1) search.NoteGradient(stage == 1 ? "b" : "a");
    ExpectOrigin(nan.Step(), {{1}, 3, "b", Place::kGradient});
  });
}

// It sums "w" over the ranks, each of which holds a copy.
Accumulator SummingAccumulator(Job& job, Layout& layout, bool sync_on_last) {
  const auto reduce = [&job](std::span<const TensorView> local, std::span<const TensorView> sums) {
    const double own = *static_cast<const float*>(local[0].data);
    const auto total = job.AllReduce(std::vector{own}, Reduction::kSum);
    if (total.ok()) *static_cast<float*>(sums[0].data) = static_cast<float>((*total)[0]);
    return total.status();
  };
  return Must(
      Accumulator::Create(layout, {.steps = 3}, TensorReduction{{{"w", 1}}, reduce, sync_on_last}));
}

TEST(Origin, AccumulatorTellsTheMicrobatchOfALoss) {
  Cluster().Run(2, [](Job& job) {
    Layout layout = Must(job.Declare({{.name = "w", .shape = {1}, .replicas = 2}}));
    for (const bool sync_on_last : {true, false}) {
      Accumulator accumulator = SummingAccumulator(job, layout, sync_on_last);
      for (const int bad : {1, 2, 3}) {
        Stepped last;
        for (int i = 0; i < 3; ++i) {
          last = Feed(accumulator, {1}, {job.rank() == 1 && i >= bad ? NAN : 1.0, 1});
        }
        if (bad < 3) ExpectOrigin(Finished(last), {{1}, bad, "", Place::kLoss});
        EXPECT_EQ(Finished(last).origin.has_value(), bad < 3);
      }
    }
  });
}

TEST(Origin, AccumulatorTellsWhoseGradientItWasBeforeItsReductionSpreadIt) {
  Cluster().Run(2, [](Job& job) {
    Layout layout = Must(job.Declare({{.name = "w", .shape = {1}, .replicas = 2}}));
    for (const bool sync_on_last : {true, false}) {
      Accumulator accumulator = SummingAccumulator(job, layout, sync_on_last);
      for (const int bad : {1, 3}) {
        Stepped last;
        for (int i = 0; i < 3; ++i) {
          last = Feed(accumulator, {job.rank() == 1 && i == bad ? NAN : 1.0F}, {1, 1});
        }
        EXPECT_EQ(Finished(last).origin.has_value(), bad < 3);
        // Only the window's sum is read where only that is reduced.
        const auto microbatch = sync_on_last ? std::nullopt : std::optional<int64_t>(bad);
        if (bad < 3) ExpectOrigin(Finished(last), {{1}, microbatch, "w", Place::kGradient});
      }
    }
  });
}

TEST(CollectiveOrder, StepThatRepeatsTheLastMakesNoRound) {
  Cluster().Run(2, [](Job& job) {
    CollectiveOrder order(job);
    const auto step = [&] {
      for (const char* name : {"a", "b", "a", "c"}) EXPECT_TRUE(IsOk(order.Enter(name)));
    };
    step();
    step();
    if (job.rank() == 0) step();  // A round would not meet rank 1's.
    EXPECT_TRUE(IsOk(job.Barrier("done")));
  });
}

TEST(CollectiveOrder, NewOrderPassesIfAllTakeItAndFailsIfTheyDiffer) {
  Cluster().Run(3, [](Job& job) {
    CollectiveOrder order(job);
    for (const char* name : {"a", "b", "a", "b", "a", "c", "a"}) {
      EXPECT_TRUE(IsOk(order.Enter(name)));
    }
    order.Forget();
    const absl::Status status = order.Enter(job.rank() == 1 ? "head" : "a");
    EXPECT_TRUE(Fails(status, ErrorKind::kOrder, {"\"head\"", "\"a\""}));
    EXPECT_EQ(Blamed(status), std::vector{1});
  });
}

}  // namespace
}  // namespace gradcoord::test
