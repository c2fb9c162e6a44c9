#include <functional>

#include "server/cluster.h"

namespace gradcoord::test {
namespace {

class OrderTest : public testing::Test {
 protected:
  void Open(const std::string& group, const std::vector<int>& ranks) {
    for (const int rank : ranks) job[rank].Open(group, ranks);
    for (const int rank : ranks) ASSERT_TRUE(job[rank].ok());
  }

  Cluster cluster;
  Job& job = cluster.Start(4);
};

TEST_F(OrderTest, SumIsExactAndGatherIsByRankInAnyOrderOfArrival) {
  const double values[] = {1e300, 1, -1e300, 0.5};
  for (const int rank : {1, 0, 3, 2}) job[rank].Call(Sum({values[rank]}));
  for (const Worker& worker : job) EXPECT_EQ(worker.values(), std::vector{1.5});
  for (const int rank : {3, 1, 0, 2}) job[rank].Call(Gather({values[rank]}));
  EXPECT_EQ(job[3].values(), (std::vector{1e300, 1.0, -1e300, 0.5}));
}

struct Mismatch {
  const char* name;
  std::function<void(Worker&)> usual;
  std::function<void(Worker&)> odd;
  std::vector<std::string> facts;
};

void PrintTo(const Mismatch& mismatch, std::ostream* out) { *out << mismatch.name; }

std::function<void(Worker&)> Calls(const v1::Contribution& contribution) {
  return [=](Worker& worker) { worker.Call(contribution); };
}

std::function<void(Worker&)> Steps(const StepSettings& settings) {
  return [=](Worker& worker) { worker.Step({}, settings); };
}

std::function<void(Worker&)> Steps(v1::StepMode mode, uint64_t layout) {
  v1::Contribution contribution;
  contribution.mutable_step()->set_mode(mode);
  contribution.mutable_step()->set_layout(layout);
  contribution.mutable_step()->mutable_settings()->set_loss_scale(1);
  contribution.mutable_step()->mutable_settings()->set_loss_replicas(1);
  return Calls(contribution);
}

std::vector<Mismatch> Mismatches() {
  const auto plain = Steps({});
  const auto clip = Steps(v1::STEP_MODE_CLIP, 1);
  return {
      {"Call", Calls(Sum({1})), Calls(Barrier()), {"all_reduce", "barrier"}},
      {"Reduction", Calls(Sum({1})), Calls(Max({1})), {"reduction=sum", "reduction=max"}},
      {"Tag", Calls(Sum({1}, "loss")), Calls(Sum({1}, "tokens")), {"\"loss\"", "\"tokens\""}},
      {"Length", Calls(Gather({1})), Calls(Gather({1, 2})), {"length=1", "length=2"}},
      {"Mode", clip, Steps(v1::STEP_MODE_FINISH, 1), {"clip", "finish_step"}},
      {"Layout", clip, Steps(v1::STEP_MODE_CLIP, 2), {"layout=1", "layout=2"}},
      {"Step", Steps({.step = 7}), Steps({.step = 8}), {"step=7", "step=8"}},
      {"MaxNorm", plain, Steps({.max_norm = std::nullopt}), {"max_norm=1", "max_norm=none"}},
      {"Epsilon", plain, Steps({.epsilon = 0.5}), {"epsilon=0.5"}},
      {"LossScale", plain, Steps({.loss_scale = 1024}), {"loss_scale=1024"}},
      {"LossReplicas", plain, Steps({.loss_replicas = 2}), {"loss_replicas=2"}},
      {"ReplicaCheck", plain, Steps({.replica_check = ReplicaCheck::kOff}), {"replica_check=off"}},
      {"Tolerance", plain, Steps({.replica_tolerance = 0.5}), {"replica_tolerance=0.5"}},
  };
}

class MismatchTest : public OrderTest, public testing::WithParamInterface<Mismatch> {};

TEST_P(MismatchTest, ReachesWaitingRanksWithinTwoSecondsThoughOneRankNeverComes) {
  for (int layout = 0; layout < 2; ++layout) {
    for (Worker& worker : job) worker.Declare({});
  }
  GetParam().odd(job[1]);
  GetParam().usual(job[0]);
  GetParam().usual(job[2]);
  cluster.Wait(seconds(2));
  Expected expected{ErrorKind::kOrder, {1}, GetParam().facts};
  expected.facts.insert(expected.facts.end(), {"round 3", "node1, pid 101"});
  for (const int rank : {0, 1, 2}) EXPECT_TRUE(Failed(job[rank], expected));
  ASSERT_EQ(job[3].failures.size(), 1);
  GetParam().usual(job[3]);
  EXPECT_TRUE(AllFailed(job, expected));
}

INSTANTIATE_TEST_SUITE_P(Each, MismatchTest, testing::ValuesIn(Mismatches()));

TEST_F(OrderTest, MismatchWithAllPresentFailsAtOnceAndStandsUntilTheNextEpoch) {
  for (Worker& worker : job) worker.Call(worker.rank == 0 ? Max({1}) : Sum({1}));
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kOrder, {0}, {"round 1"}}));
  for (Worker& worker : job) worker.Call(Barrier());
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kOrder, {0}, {"round 1"}}));
  for (Worker& worker : job) worker.Join();
  EXPECT_EQ(job[0].epoch(), 2);
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(OrderTest, MismatchWithNoMajorityNamesAll) {
  for (Worker& worker : job) worker.Call(worker.rank < 2 ? Max({1}) : Sum({1}));
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kOrder, {0, 1, 2, 3}}));
}

TEST_F(OrderTest, IdenticalRetryCountsOnceAndGetsTheSameAnswerAfterwards) {
  job[0].Call(Sum({10}));
  EXPECT_TRUE(job[0].Inject(job[0].last_call).empty());
  for (const int rank : {1, 2, 3}) job[rank].Call(Sum({1}));
  EXPECT_EQ(job[1].values(), std::vector{13.0});
  job[1].Call(Barrier());
  const auto replies = job[0].Inject(job[0].last_call);
  ASSERT_EQ(replies.size(), 1);
  EXPECT_EQ(replies[0].result().SerializeAsString(), job[0].answer->result.SerializeAsString());
}

TEST_F(OrderTest, ChangedRetryFailsTheGroupInThatRanksName) {
  job[0].Call(Sum({1}));
  job[2].Call(Sum({1}));
  v1::WorkerMessage changed = job[2].last_call;
  changed.mutable_contribution()->mutable_all_reduce()->set_values(0, 2);
  job[2].Inject(changed);
  for (const int rank : {0, 2}) {
    EXPECT_TRUE(Failed(job[rank], {ErrorKind::kOrder, {2}, {"two different contributions"}}));
  }
}

TEST_F(OrderTest, RetryOfARoundLongOverHarmsNobody) {
  ASSERT_TRUE(CarriesOn(job));
  const v1::WorkerMessage old = job[0].last_call;
  ASSERT_TRUE(CarriesOn(job));
  EXPECT_TRUE(Is(job[0].Inject(old).at(0).result().error(), {ErrorKind::kOrder, {0}, {"is over"}}));
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(OrderTest, SkippedRoundFailsTheGroupInThatRanksName) {
  job[0].Call(Barrier());
  v1::WorkerMessage ahead = job[0].last_call;
  ahead.mutable_contribution()->mutable_round()->set_sequence(2);
  job[1].Inject(ahead);
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kOrder, {1}, {"skipped round 1"}}));
}

TEST_F(OrderTest, LeavingWhileOthersWaitNamesTheLeaverAndItsLastRound) {
  ASSERT_TRUE(CarriesOn(job));
  job[0].Call(Barrier("eval"));
  job[3].Leave();
  cluster.Wait(seconds(2));
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kOrder, {3}, {"node3", "\"eval\"", "entered round 1"}}));
}

TEST_F(OrderTest, LeavingIsNoErrorUntilSomeoneNeedsTheLeaver) {
  Open("rest", {0, 1, 2});
  job[3].Leave();
  cluster.Wait(seconds(30));
  for (const int rank : {0, 1, 2}) job[rank].Call(Sum({1}), "rest");
  EXPECT_EQ(job[0].values(), std::vector{3.0});
  EXPECT_TRUE(job[0].failures.empty());
  for (const int rank : {0, 1, 2}) job[rank].Call(Barrier());
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kOrder, {3}, {"left"}}));
}

TEST_F(OrderTest, GroupsKeepTheirOwnOrderAndTheirOwnFailures) {
  Open("even", {0, 2});
  Open("odd", {1, 3});
  job[0].Call(Sum({1}), "even");
  job[1].Call(Sum({10}), "odd");
  job[2].Call(Max({2}), "even");
  job[3].Call(Sum({20}), "odd");
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kOrder, {0, 2}, {"group \"even\""}}));
  EXPECT_EQ(job[1].values(), std::vector{30.0});
  EXPECT_TRUE(job[1].failures.empty());
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(OrderTest, MemberListThatDiffersNamesTheOddRank) {
  job[0].Open("data", {0, 1});
  job[1].Open("data", {0, 1, 2});
  job[2].Open("data", {0, 1, 2});
  for (const int rank : {0, 1, 2}) {
    EXPECT_TRUE(Failed(job[rank], {ErrorKind::kOrder, {0}, {"ranks=[0, 1]", "ranks=[0-2]"}}));
  }
}

TEST_F(OrderTest, NameOfAnOpenGroupIsRefusedToOthersAndItsMembersCarryOn) {
  Open("data", {0, 1});
  job[2].Open("data", {2, 3});
  EXPECT_TRUE(Failed(job[2], {ErrorKind::kOrder, {2}, {"ranks 0, 1 already have that name"}}));
  job[3].Call(Barrier(), "data");
  EXPECT_TRUE(Failed(job[3], {ErrorKind::kOrder, {3}, {"not opened"}}));
  for (const int rank : {0, 1}) job[rank].Call(Sum({1}), "data");
  EXPECT_EQ(job[0].values(), std::vector{2.0});
}

TEST_F(OrderTest, MalformedMemberListIsRefusedToTheCaller) {
  job[0].Open("data", {0, 4});
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kArgument, {0}, {"rank 4", "world_size=4"}}));
  job[0].Open("data", {1, 2});
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kArgument, {0}, {"not among"}}));
  Open("data", {0, 1});
}

TEST_F(OrderTest, CycleOfThreeGroupsIsADeadlockAtTheNextTick) {
  Open("a", {0, 1});
  Open("b", {1, 2});
  Open("c", {0, 2});
  job[3].Call(Barrier());  // Held up by the cycle, but no part of it.
  job[0].Call(Barrier(), "a");
  job[1].Call(Barrier(), "b");
  job[2].Call(Barrier(), "c");
  cluster.Wait(server::Coordinator::kTick);
  EXPECT_TRUE(AllFailed(
      job, {ErrorKind::kOrder, {0, 1, 2}, {"deadlock", "\"a\"", "\"b\"", "\"c\"", "same order"}}));
}

TEST_F(OrderTest, ChainOfWaitsThatEndsInAWorkingRankIsNoDeadlock) {
  Open("a", {0, 1});
  Open("b", {1, 2});
  job[0].Call(Barrier(), "a");
  job[1].Call(Barrier(), "b");
  cluster.Wait(seconds(30));
  job[2].Call(Barrier(), "b");
  job[1].Call(Barrier(), "a");
  EXPECT_TRUE(AllOk(job));
}

TEST_F(OrderTest, AbortFailsTheRoundEverywhereWithItsReasonAndTheJobCarriesOn) {
  for (Worker& worker : job) worker.Call(worker.rank == 2 ? Abort("weight is -1") : Sum({1}));
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kArgument, {2}, {"node2", "weight is -1"}}));
  EXPECT_TRUE(job[0].failures.empty());
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(OrderTest, AbortsWithDifferentReasonsNameEveryRankAndQuoteTwo) {
  for (Worker& worker : job) worker.Call(Abort("bad batch " + std::to_string(worker.rank)));
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kArgument, {0, 1, 2, 3}, {"batch 0", "batch 1"}}));
}

TEST_F(OrderTest, AbortReachesBusyRanksByCallbackAndTheirCallsGetItLater) {
  job[2].Call(Abort("out of memory"));
  cluster.Wait(seconds(2));
  const Expected expected{ErrorKind::kArgument, {2}, {"out of memory"}};
  for (const int rank : {0, 1, 3}) {
    ASSERT_EQ(job[rank].failures.size(), 1);
    EXPECT_TRUE(Is(job[rank].failures[0], expected));
    job[rank].Call(Sum({1}));
  }
  EXPECT_TRUE(AllFailed(job, expected));
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(OrderTest, RankThatKeepsAbortingGetsAtMost64RoundsAhead) {
  int ahead = 0;
  for (; ahead < 100; ++ahead) {
    job[0].Call(Abort("try " + std::to_string(ahead)));
    cluster.Wait(seconds(2));
    if (job[0].waiting()) break;
  }
  ASSERT_EQ(ahead, 64);
  for (int round = 0; round <= ahead; ++round) {
    for (const int rank : {1, 2, 3}) job[rank].Call(Barrier());
    ASSERT_TRUE(Failed(job[1], {ErrorKind::kArgument, {0}, {"try " + std::to_string(round)}}));
  }
  EXPECT_TRUE(CarriesOn(job));
}

}  // namespace
}  // namespace gradcoord::test
