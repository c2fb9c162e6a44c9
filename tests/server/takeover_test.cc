// A coordinator that dies, and the one that takes its jobs over from the store.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "server/cluster.h"

namespace gradcoord::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr ErrorKind kChanged = ErrorKind::kMembershipChanged;

class TakeoverTest : public testing::Test {
 protected:
  void Declare() {
    for (Worker& worker : job_) worker.Declare({{.name = "w", .shape = {1}, .replicas = 3}});
  }

  void ExpectUndisturbed() {
    for (const Worker& worker : job_) {
      EXPECT_THAT(worker.failures, IsEmpty());
      EXPECT_EQ(worker.epoch(), 1U);
    }
    EXPECT_TRUE(CarriesOn(job_));
  }

  Cluster cluster_{{}, /*stored=*/true};
  Job& job_ = cluster_.Start(3);
};

TEST_F(TakeoverTest, RoundsWriteNothing) {
  Declare();
  for (Worker& worker : job_) worker.Step({{2}});
  EXPECT_TRUE(AllOk(job_));
  EXPECT_EQ(cluster_.writes, 1);
}

TEST_F(TakeoverTest, OpenRoundCountsEachRankOnce) {
  job_[0].Call(Sum({1}));
  job_[1].Call(Sum({10}));
  cluster_.Restart();
  job_[2].Call(Sum({100}));
  for (const Worker& worker : job_) EXPECT_THAT(worker.values(), ElementsAre(111));
  ExpectUndisturbed();
}

TEST_F(TakeoverTest, LayoutsGroupsAndKeysGoOn) {
  Declare();
  job_[0].Open("ends", {0, 2});
  job_[2].Open("ends", {0, 2});
  job_[1].SetKey("port", "29500");
  cluster_.Restart();
  for (Worker& worker : job_) worker.Step({{2}});
  EXPECT_EQ(job_[1].step().norm(), 2);
  EXPECT_EQ(job_[1].inquiries, 0);
  for (Worker& worker : job_) worker.Step({{worker.rank == 1 ? 3.0 : 2.0}});
  EXPECT_TRUE(AllFailed(job_, {ErrorKind::kReplica, {1}, {"\"w\""}}));
  job_[0].Call(Sum({1}), "ends");
  job_[2].Call(Sum({2}), "ends");
  EXPECT_THAT(job_[0].values(), ElementsAre(3));
  job_[0].GetKey("port");
  EXPECT_EQ(job_[0].answer.value().value, "29500");
  ExpectUndisturbed();
}

TEST_F(TakeoverTest, DeclarationThatReachedOnlyOneRankHoldsForAll) {
  job_[1].deaf = job_[2].deaf = true;
  Declare();
  cluster_.Restart();
  ASSERT_TRUE(AllOk(job_));
  for (Worker& worker : job_) worker.Step({{2}});
  EXPECT_EQ(job_[2].step().norm(), 2);
  EXPECT_EQ(job_[2].inquiries, 0);
}

TEST_F(TakeoverTest, ResultThatASurvivorHoldsReachesTheOthersBeforeADeathDoes) {
  job_[2].deaf = true;
  for (Worker& worker : job_) worker.Call(Sum({1}));
  job_[0].frozen = true;
  cluster_.Restart();
  cluster_.Wait(seconds(11));
  EXPECT_THAT(job_[2].values(), ElementsAre(3));
  job_[2].Call(Sum({1}));
  EXPECT_TRUE(Failed(job_[2], {kChanged, {0}, {"did not reconnect"}}));
}

TEST_F(TakeoverTest, ResultThatOnlyAnEvictedRankHoldsStaysVoid) {
  job_[1].deaf = job_[2].deaf = true;
  for (Worker& worker : job_) worker.Call(Sum({1}));
  job_[0].frozen = true;
  cluster_.Restart();
  cluster_.Wait(seconds(9));
  job_[2].deaf = true;
  cluster_.Wait(seconds(2));
  EXPECT_TRUE(Failed(job_[1], {kChanged, {0}, {}}));
  job_[0].frozen = false;
  cluster_.Restart();
  cluster_.Wait(seconds(1));
  EXPECT_TRUE(Failed(job_[2], {kChanged, {0}, {}}));
}

TEST_F(TakeoverTest, RoundsThatFailedWithoutASlowRankStillFailForIt) {
  for (const char* reason : {"first", "second"}) {
    job_[0].Call(Abort(reason));
    job_[1].Call(Barrier());
    cluster_.Wait(seconds(2));
  }
  cluster_.Restart();
  for (const char* reason : {"first", "second"}) {
    job_[2].Call(Barrier());
    EXPECT_TRUE(Failed(job_[2], {ErrorKind::kArgument, {0}, {reason}}));
  }
  EXPECT_TRUE(CarriesOn(job_));
}

TEST_F(TakeoverTest, FailureOfAGroupStands) {
  for (Worker& worker : job_) worker.Call(Barrier(worker.rank == 1 ? "odd" : ""));
  cluster_.Restart();
  for (Worker& worker : job_) worker.Call(Barrier());
  EXPECT_TRUE(AllFailed(job_, {ErrorKind::kOrder, {1}, {"odd"}}));
}

TEST_F(TakeoverTest, NobodyIsEvictedWhileNobodyCanReachIt) {
  for (Worker& worker : job_) worker.unreachable = true;
  cluster_.Restart();
  cluster_.Wait(minutes(4));
  EXPECT_EQ(cluster_.Status().state(), v1::JobStatus::STATE_RECOVERING);
  for (Worker& worker : job_) worker.unreachable = false;
  cluster_.Wait(seconds(1));
  ExpectUndisturbed();
}

TEST_F(TakeoverTest, LeaverLingersUntilItsPeersHaveTheLastResult) {
  job_[1].deaf = job_[2].deaf = true;
  for (Worker& worker : job_) worker.Call(Sum({1}));
  job_[0].Leave();
  cluster_.Wait(seconds(4));
  EXPECT_FALSE(job_[0].session.closed());
  cluster_.Restart();
  cluster_.Wait(milliseconds(100));
  EXPECT_THAT(job_[1].values(), ElementsAre(3));
  EXPECT_TRUE(job_[0].session.closed());
}

TEST_F(TakeoverTest, LastRankOutlivesTheOthersAndARestartAndThenTheRecordGoes) {
  job_[0].Leave();
  job_[1].Leave();
  cluster_.Wait(seconds(1));
  cluster_.Restart();
  cluster_.Wait(std::chrono::hours(1), seconds(1));
  EXPECT_THAT(job_[2].failures, IsEmpty());
  job_[2].Leave();
  EXPECT_TRUE(job_[2].session.closed());
  EXPECT_EQ(cluster_.Status().history().outcome(), v1::JobHistory::OUTCOME_FINISHED);
  cluster_.Wait(std::chrono::days(7), std::chrono::days(1));
  EXPECT_THAT(cluster_.store, IsEmpty());
  EXPECT_EQ(cluster_.Status().name(), "");
}

TEST_F(TakeoverTest, JobThatNobodyComesBackToEnds) {
  for (Worker& worker : job_) worker.frozen = true;
  cluster_.Restart();
  cluster_.Wait(minutes(11), seconds(1));
  EXPECT_TRUE(cluster_.store.at("run1").has_ended_unix_time_us());
  EXPECT_EQ(cluster_.coordinator.bytes_held(), 0U);
}

TEST_F(TakeoverTest, EpochIsNotAnnouncedUntilItIsStored) {
  cluster_.store_failure = Error{ErrorKind::kUnavailable, "the disk is full"};
  for (Worker& worker : job_) worker.Join();
  cluster_.Wait(seconds(30));
  EXPECT_TRUE(job_[0].waiting());
  EXPECT_THAT(cluster_.Status().waiting_for(), HasSubstr("the disk is full"));
  cluster_.store_failure.reset();
  cluster_.Wait(seconds(1));
  EXPECT_EQ(job_[0].epoch(), 2U);
  EXPECT_EQ(cluster_.store.at("run1").epoch(), 2U);
}

TEST_F(TakeoverTest, EpochThatOnlySomeHeardOfGoesOn) {
  job_[2].deaf = true;
  for (Worker& worker : job_) worker.Join();
  job_[0].Call(Sum({1}));
  cluster_.Restart();
  EXPECT_EQ(job_[2].epoch(), 2U);
  job_[1].Call(Sum({1}));
  job_[2].Call(Sum({1}));
  EXPECT_THAT(job_[0].values(), ElementsAre(3));
}

TEST_F(TakeoverTest, WithoutItsLeaseItCompletesRoundsAndEvictsNobody) {
  cluster_.coordinator.SetLease(false, cluster_.now());
  EXPECT_TRUE(CarriesOn(job_));
  job_[2].frozen = true;
  job_[0].Call(Barrier());
  cluster_.Wait(minutes(1));
  EXPECT_TRUE(job_[0].waiting());
  cluster_.coordinator.SetLease(true, cluster_.now());
  cluster_.Wait(seconds(11));
  EXPECT_TRUE(Failed(job_[0], {kChanged, {2}, {}}));
}

TEST_F(TakeoverTest, MalformedRecordIsRefused) {
  v1::JobRecord record = cluster_.store.at("run1");
  record.set_job("other");
  record.mutable_members(1)->set_place(9);
  EXPECT_EQ(cluster_.coordinator.Restore(record, cluster_.now()),
            (Error{ErrorKind::kArgument, "a member is malformed"}));
  EXPECT_EQ(cluster_.Status("other").name(), "");
}

TEST_F(TakeoverTest, JobIsAnsweredWhenItsOwnRecordIsTakenAndNoSooner) {
  Job& other = cluster_.Start(1, "other");
  const auto records = std::exchange(cluster_.store, {});
  for (Worker& worker : job_) worker.unreachable = true;
  other[0].unreachable = true;
  cluster_.Restart();
  cluster_.coordinator.BeginTakeover();
  for (Worker& worker : job_) {
    worker.unreachable = false;
    worker.Call(Sum({1}));
  }
  other[0].unreachable = false;
  other[0].Call(Barrier());
  Worker& fresh = cluster_.Add(0, 1, "fresh");
  cluster_.Wait(seconds(1));
  EXPECT_TRUE(job_[0].waiting() && fresh.waiting());

  cluster_.coordinator.OnTaken("run1", Error{ErrorKind::kUnavailable, "it is full"},
                               cluster_.now());
  cluster_.Wait(seconds(1));
  ASSERT_EQ(cluster_.coordinator.Restore(records.at("run1"), cluster_.now()), std::nullopt);
  cluster_.coordinator.OnTaken("run1", std::nullopt, cluster_.now());
  cluster_.Wait(seconds(1));
  EXPECT_THAT(job_[0].values(), ElementsAre(3));
  ExpectUndisturbed();
  EXPECT_TRUE(other[0].waiting() && fresh.waiting());

  cluster_.coordinator.OnDamaged("other", "it is torn");
  cluster_.coordinator.EndTakeover(cluster_.now());
  cluster_.Wait(seconds(1));
  EXPECT_TRUE(fresh.ok());
  EXPECT_TRUE(Failed(other[0], {kChanged, {0}, {"it is torn"}}));
}

TEST(NoStoreTest, RestartEndsTheEpochButNotTheState) {
  Cluster cluster;
  Job& job = cluster.Start(2);
  job[0].Call(Barrier());
  cluster.Restart();
  EXPECT_TRUE(Failed(job[0], {kChanged, {0}, {"restarted"}}));
  for (Worker& worker : job) worker.Join(6);
  EXPECT_EQ(job[1].epoch(), 2U);
  EXPECT_THAT(job[1].holders(), ElementsAre(0, 1));
}

TEST(EventsTest, JobsLifeIsReportedInOrder) {
  using Kind = server::Event::Kind;
  Cluster cluster;
  Job& job = cluster.Start(2);
  job[1].Call(Barrier());
  cluster.Wait(seconds(2));
  job[0].Call(Barrier());
  for (Worker& worker : job) worker.Call(Abort("no data"));
  const v1::GroupStatus world = cluster.coordinator.Status({}, cluster.now()).jobs(0).groups(0);
  EXPECT_EQ(world.recent_rounds(0).last_rank(), 0);
  EXPECT_EQ(world.recent_rounds(1).last_rank(), 1);
  for (Worker& worker : job) worker.Leave();
  std::vector<Kind> kinds;
  kinds.reserve(cluster.events.size());
  for (const server::Event& event : cluster.events) kinds.push_back(event.kind);
  ASSERT_THAT(kinds, ElementsAre(Kind::kJobStarted, Kind::kEpochFormed, Kind::kRoundEnded,
                                 Kind::kRefusal, Kind::kRoundEnded, Kind::kJobEnded));
  EXPECT_EQ(cluster.events[2].wait, seconds(2));
}

}  // namespace
}  // namespace gradcoord::test
