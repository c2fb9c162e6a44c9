#include "server/cluster.h"

namespace gradcoord::test {
namespace {

class MembershipTest : public testing::Test {
 protected:
  Cluster cluster;
  Job& job = cluster.Start(3);
};

TEST_F(MembershipTest, SecondClaimNamesBothHostsAndLeavesTheHolderUndisturbed) {
  v1::Join claim = cluster.Identity(1, 3);
  claim.set_host("elsewhere");
  EXPECT_TRUE(Failed(cluster.Add(claim), {ErrorKind::kJoin, {1}, {"node1", "elsewhere"}}));
  cluster.Wait(seconds(2));
  EXPECT_TRUE(CarriesOn(job));
  EXPECT_EQ(job[1].streams_opened, 1);
}

TEST_F(MembershipTest, AnotherWorldSizeIsRefusedWithBothSizes) {
  EXPECT_TRUE(Failed(cluster.Add(3, 4), {ErrorKind::kJoin, {3}, {"world_size=4", "world_size=3"}}));
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(MembershipTest, DeathFailsTheEpochAfterTheGraceAndARestartFormsTheNext) {
  ASSERT_TRUE(CarriesOn(job));
  job[0].Call(Barrier());
  job[2].Kill();
  Worker& restarted = cluster.Add(2, 3);
  cluster.Wait(milliseconds(450));
  EXPECT_TRUE(job[0].waiting());
  cluster.Wait(milliseconds(50));
  const Expected expected{ErrorKind::kMembershipChanged,
                          {2},
                          {"node2, pid 102", "round 1", "Its own log should say why"}};
  EXPECT_TRUE(Failed(job[0], expected));
  ASSERT_EQ(job[1].failures.size(), 1);
  EXPECT_TRUE(Is(job[1].failures[0], expected));

  job[0].Join();
  job[1].Join();
  cluster.Wait(seconds(1));
  EXPECT_EQ(restarted.epoch(), 2);
  for (Worker* worker : {&job[0], &job[1], &restarted}) worker->Call(Sum({1}));
  EXPECT_EQ(restarted.values(), std::vector{3.0});
}

TEST_F(MembershipTest, SilentRankIsNamedAfterTenSecondsAndToldWhenItWakes) {
  job[1].frozen = true;
  job[0].Call(Barrier());
  cluster.Wait(milliseconds(9950));
  EXPECT_TRUE(job[0].waiting());
  cluster.Wait(milliseconds(50));
  const Expected expected{ErrorKind::kMembershipChanged, {1}, {"node1, pid 101", "10 s"}};
  EXPECT_TRUE(Failed(job[0], expected));
  job[1].frozen = false;
  cluster.Wait(milliseconds(50));
  job[1].Call(Barrier());
  EXPECT_TRUE(Failed(job[1], expected));
}

TEST_F(MembershipTest, StuckRankDrawsAWarningAtOneMinuteAndAStallAtTen) {
  ASSERT_TRUE(CarriesOn(job));
  job[0].Call(Barrier("eval"));
  job[1].Call(Barrier("eval"));
  cluster.Wait(milliseconds(59950));
  EXPECT_TRUE(job[0].warnings.empty());
  cluster.Wait(milliseconds(50));
  ASSERT_EQ(job[0].warnings.size(), 1);
  EXPECT_EQ(job[0].warnings[0].ranks, std::vector{2});
  EXPECT_EQ(job[0].warnings[0].first_waiting_rank, 0);
  EXPECT_NE(job[0].warnings[0].message.find("rank 2 (node2, pid 102)"), std::string::npos);
  cluster.Wait(minutes(9) - milliseconds(50));
  EXPECT_TRUE(job[0].waiting());
  EXPECT_EQ(job[0].warnings.size(), 1);
  cluster.Wait(milliseconds(50));
  const Expected expected{
      ErrorKind::kStall, {2}, {"\"eval\"", "node2, pid 102", "entered round 1"}};
  EXPECT_TRUE(Failed(job[0], expected));
  ASSERT_EQ(job[2].failures.size(), 1);
  EXPECT_TRUE(Is(job[2].failures[0], expected));
}

TEST_F(MembershipTest, StallLooksPastARankThatIsHeldUpInAnotherGroup) {
  for (const int rank : {0, 1}) job[rank].Open("a", {0, 1});
  for (const int rank : {1, 2}) job[rank].Open("b", {1, 2});
  job[0].Call(Barrier(), "a");
  cluster.Wait(seconds(5));
  job[1].Call(Barrier(), "b");
  cluster.Wait(minutes(10), seconds(1));
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kStall, {2}, {"other groups"}}));
}

TEST_F(MembershipTest, JobThatMakesNoCallsForAnHourIsLeftAlone) {
  cluster.Wait(minutes(60), seconds(1));
  EXPECT_TRUE(CarriesOn(job));
  EXPECT_TRUE(job[0].warnings.empty());
}

TEST_F(MembershipTest, RejoinEndsTheEpochForTheOthersInTheCallersName) {
  job[0].Call(Barrier());
  job[1].Join();
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kMembershipChanged, {1}, {"called rejoin"}}));
}

TEST_F(MembershipTest, DeathAfterAGroupFailedTellsOutsidersTheFirstCause) {
  for (const int rank : {0, 1}) job[rank].Open("a", {0, 1});
  job[0].Call(Sum({1}), "a");
  job[1].Call(Max({1}), "a");
  job[2].Call(Barrier());
  job[1].Kill();
  cluster.Wait(seconds(1));
  EXPECT_TRUE(
      Failed(job[2], {ErrorKind::kMembershipChanged, {1}, {"OrderError", "reduction=max"}}));
}

TEST_F(MembershipTest, ContributionFromAnOldEpochIsRefusedAndNotCounted) {
  for (Worker& worker : job) worker.Call(Sum({100}));
  const v1::WorkerMessage old = job[0].last_call;
  for (Worker& worker : job) worker.Join();
  EXPECT_TRUE(Is(job[0].Inject(old).at(0).result().error(),
                 {ErrorKind::kMembershipChanged, {0}, {"epoch 1"}}));
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(MembershipTest, ResumeByAnotherIncarnationIsRefusedAndHarmsNobody) {
  v1::WorkerMessage message;
  *message.mutable_join() = cluster.Identity(0, 3);
  message.mutable_join()->set_epoch(1);
  message.mutable_join()->set_resume(true);
  EXPECT_TRUE(Is(cluster.SendOnNewStream(message).at(0).goodbye().error(),
                 {ErrorKind::kMembershipChanged, {0}, {"epoch 1"}}));
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(MembershipTest, DelayedStreamCannotDisplaceANewerOne) {
  v1::WorkerMessage first;
  *first.mutable_join() = cluster.Identity(0, 1, "lone");
  Worker& worker = cluster.Add(first.join());
  worker.BreakStream();
  first.mutable_join()->set_attempt(1);
  EXPECT_TRUE(
      Is(cluster.SendOnNewStream(first).at(0).goodbye().error(), {ErrorKind::kUnavailable}));
  worker.Call(Barrier());
  EXPECT_TRUE(worker.ok());
  EXPECT_EQ(worker.streams_opened, 2);
}

TEST_F(MembershipTest, ResultThatOneRankHasReachesAnotherEvenAfterTheEpochFails) {
  job[1].deaf = true;
  for (Worker& worker : job) worker.Call(Sum({2}));
  job[2].Kill();
  cluster.Wait(seconds(1));
  job[1].deaf = false;
  job[1].BreakStream();
  EXPECT_EQ(job[1].values(), std::vector{6.0});
  EXPECT_EQ(job[1].failures.size(), 1);
}

TEST_F(MembershipTest, JobThatAllHaveLeftEndsAndItsNameIsFree) {
  ASSERT_TRUE(CarriesOn(job));
  for (Worker& worker : job) worker.Leave();
  EXPECT_EQ(cluster.coordinator.bytes_held(), 0);
  EXPECT_EQ(cluster.Status().state(), v1::JobStatus::STATE_ENDED);
  EXPECT_TRUE(CarriesOn(cluster.Start(2)));
}

TEST_F(MembershipTest, KeyReachesThoseWhoAskedBeforeAndAfterItWasSet) {
  const std::string value("\0\xff", 2);
  job[0].GetKey("address");
  EXPECT_TRUE(job[0].waiting());
  job[1].SetKey("address", value);
  job[2].GetKey("address");
  ASSERT_TRUE(AllOk(job));
  EXPECT_EQ(job[0].answer->value, value);
  EXPECT_EQ(job[2].answer->value, value);
}

TEST_F(MembershipTest, KeyIsSetOnceInAnEpochAndGoneInTheNext) {
  job[1].SetKey("address", "a");
  job[2].SetKey("address", "a");
  EXPECT_TRUE(job[2].ok());
  job[0].SetKey("address", "b");
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kArgument, {0}, {"\"address\"", "rank 1"}}));
  for (Worker& worker : job) worker.Join();
  job[0].SetKey("address", "b");
  EXPECT_TRUE(job[0].ok());
}

TEST_F(MembershipTest, WaitForAKeyEndsWhenTheEpochFails) {
  job[0].GetKey("address");
  job[1].Kill();
  cluster.Wait(seconds(1));
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kMembershipChanged, {1}}));
}

TEST_F(MembershipTest, StatusShowsWhoWaitsOnWhomAndWhoIsUsuallyLast) {
  for (int round = 0; round < 10; ++round) {
    for (const int rank : {0, 2}) job[rank].Call(Sum({1}));
    cluster.Wait(milliseconds(100));
    job[1].Call(Sum({1}));
  }
  job[2].Call(Barrier("eval"));
  cluster.Wait(seconds(3));
  const v1::JobStatus status = cluster.Status();
  EXPECT_EQ(status.state(), v1::JobStatus::STATE_RUNNING);
  ASSERT_EQ(status.members_size(), 3);
  EXPECT_EQ(status.members(1).state(), v1::MemberStatus::STATE_WORKING);
  EXPECT_EQ(status.members(1).last_sequence(), 10);
  EXPECT_EQ(status.members(2).state(), v1::MemberStatus::STATE_WAITING);
  EXPECT_EQ(status.members(2).host(), "node2");
  const v1::GroupStatus& group = status.groups().at(0);
  EXPECT_EQ(group.open_round().ShortDebugString(),
            "sequence: 11 call: \"barrier\" tag: \"eval\" age_ms: 3000 waiting_ranks: 2 "
            "missing_ranks: 0 missing_ranks: 1");
  EXPECT_EQ(group.usually_last_rank(), 1);
  EXPECT_EQ(group.usually_last_rounds(), 10);
  ASSERT_EQ(group.recent_rounds_size(), 8);
  EXPECT_EQ(group.recent_rounds(0).sequence(), 3);
  EXPECT_EQ(group.recent_rounds(0).duration_us(), 100000);
}

TEST_F(MembershipTest, StatusFollowsAFailureAndTheNextEpochForming) {
  job[1].Kill();
  EXPECT_EQ(cluster.Status().members(1).state(), v1::MemberStatus::STATE_DISCONNECTED);
  cluster.Wait(seconds(1));
  EXPECT_EQ(cluster.Status().state(), v1::JobStatus::STATE_FAILED);
  EXPECT_EQ(cluster.Status().members(1).state(), v1::MemberStatus::STATE_LOST);
  EXPECT_TRUE(Is(cluster.Status().failure(), {ErrorKind::kMembershipChanged, {1}}));
  job[0].Join();
  EXPECT_EQ(cluster.Status().state(), v1::JobStatus::STATE_FORMING);
  EXPECT_EQ(cluster.Status().members(0).state(), v1::MemberStatus::STATE_JOINING);
}

TEST_F(MembershipTest, StallNamesBothARankThatCameLateToAnotherWaitAndWhomItWaitsFor) {
  for (const int rank : {0, 1}) job[rank].Open("a", {0, 1});
  for (const int rank : {1, 2}) job[rank].Open("b", {1, 2});
  job[0].Call(Barrier(), "a");
  cluster.Wait(minutes(6), seconds(1));
  job[1].Call(Barrier(), "b");
  cluster.Wait(minutes(4), seconds(1));
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kStall, {1, 2}, {"Rank 2 last entered"}}));
}

TEST_F(MembershipTest, LargeJobThatDoesNotFormNamesItsMissingRank) {
  Worker& first = cluster.Add(cluster.Identity(0, 300, "large"), seconds(3));
  for (int rank = 1; rank < 299; ++rank) cluster.Add(rank, 300, "large");
  cluster.Wait(seconds(3), seconds(1));
  EXPECT_TRUE(Failed(first, {ErrorKind::kUnavailable, {}, {"rank 299 of 300"}}));
}

}  // namespace
}  // namespace gradcoord::test
