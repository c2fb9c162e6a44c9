// A step's terms, groups and spikes, when members send what no worker would, and across a takeover.

#include <array>

#include "gradcoord/core/limits.h"
#include "gradcoord/proto/convert.h"
#include "server/cluster.h"

namespace gradcoord::test {
namespace {

void AskToLookInside(v1::Step& step) {
  proto::Encode({.skip = SkipSpikes{.window = 4}}, *step.mutable_settings());
  step.mutable_groups()->set_norms(1);
}

TEST(Inside, AStepThatIsMalformedFailsOnlyItsRound) {
  const auto sum = [](v1::Step& step, uint32_t group, uint32_t replicas) -> v1::GroupSums::Sum& {
    v1::GroupSums::Sum& added = *step.mutable_groups()->add_sums();
    added.set_group(group);
    added.set_replicas(replicas);
    return added;
  };
  const std::pair<std::function<void(v1::Step&)>, const char*> faults[] = {
      {[](v1::Step& step) { step.mutable_groups()->set_norms(~0U); }, "more than 32768 norms"},
      {[](v1::Step& step) { step.mutable_groups()->add_limits(-1); }, "the limit -1"},
      {[&](v1::Step& step) { sum(step, 1, 2); }, "unknown group"},
      {[&](v1::Step& step) { sum(step, 0, 0); }, "number of replicas"},
      {[&](v1::Step& step) { sum(step, 0, 2).mutable_squares()->set_negative(true); }, "range"},
      {[](v1::Step& step) { step.mutable_spikes()->add_norms(1); }, "1 norm and 0 flags"},
      {[](v1::Step& step) { step.mutable_settings()->mutable_skip()->set_window(-1); }, "window"},
      {[](v1::Step& step) { step.mutable_loss()->add_terms(); }, "name is empty"},
      {[](v1::Step& step) {
         for (size_t i = 0; i <= limits::kLossTerms; ++i) {
           step.mutable_loss()->add_terms()->set_name(std::to_string(i));
         }
       },
       "more than 64 terms"}};
  Cluster cluster;
  Job& job = cluster.Start(2);
  for (Worker& worker : job) worker.Declare({{.name = "w", .shape = {1}, .replicas = 2}});
  for (const auto& fault : faults) {
    job[0].Finish(AskToLookInside);
    job[1].Finish([&](v1::Step& step) {
      AskToLookInside(step);
      fault.first(step);
    });
    EXPECT_TRUE(AllFailed(job, {ErrorKind::kArgument, {1}, {fault.second}}));
  }
  EXPECT_TRUE(CarriesOn(job));
}

TEST(Inside, TheLongestHistoryDecidesInAnyOrderAndAcrossATakeover) {
  // By the first the step is usual, and by the second, which is the lower rank's of two, a spike.
  const SpikeHistory histories[] = {
      {2, {9, 9}, {false, false}}, {7, {1, 1}, {false, false}}, {7, {9, 9}, {false, false}}};
  for (const auto& order : {std::array{0, 1, 2}, {2, 1, 0}, {1, 0, 2}}) {
    Cluster cluster({}, /*stored=*/true);
    Job& job = cluster.Start(3);
    for (Worker& worker : job) worker.Declare({{"w", {3}, worker.rank, 3}});
    for (const int rank : order) {
      if (rank == order.back()) cluster.Restart();
      job[rank].Finish([&](v1::Step& step) {
        AskToLookInside(step);
        proto::Encode(histories[rank], *step.mutable_spikes());
        ExactSum squares;
        squares.Add(3 * 81);  // Over three ranks and a weight of 3, the norm is 9.
        step.add_squares()->set_replicas(1);
        proto::Encode(squares, *step.mutable_squares(0)->mutable_sum());
      });
    }
    ASSERT_TRUE(AllOk(job));
    for (const Worker& worker : job) {
      EXPECT_TRUE(worker.step().skipped());
      EXPECT_EQ(proto::Decode(worker.step().spikes()),
                (SpikeHistory{8, {1, 1, 9}, {false, false, true}}));
    }
  }
}

}  // namespace
}  // namespace gradcoord::test
