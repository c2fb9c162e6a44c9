// A coordinator's faults that meet a worker's coming or going.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "server/cluster.h"

namespace gradcoord::test {
namespace {

using testing::IsEmpty;

class OutageTest : public testing::Test {
 protected:
  void SetLease(bool held) { cluster_.coordinator.SetLease(held, cluster_.now()); }

  Cluster cluster_{{}, /*stored=*/true};
};

TEST_F(OutageTest, SilenceWhileTheLeaseHadLapsedDoesNotCount) {
  Job& job = cluster_.Start(2);
  job[1].frozen = true;
  cluster_.Wait(seconds(8));
  SetLease(false);
  cluster_.Wait(seconds(3));
  SetLease(true);
  cluster_.Wait(seconds(5));
  job[1].frozen = false;
  EXPECT_TRUE(CarriesOn(job));
  EXPECT_THAT(job[0].failures, IsEmpty());
}

TEST_F(OutageTest, WithoutItsLeaseItSendsHealthyMembersToLookForAnotherLeader) {
  Job& job = cluster_.Start(2);
  SetLease(false);
  cluster_.Wait(seconds(3));
  EXPECT_EQ(job[0].streams_opened, 1);
  cluster_.Wait(seconds(2));
  for (const Worker& worker : job) EXPECT_EQ(worker.streams_opened, 2);
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(OutageTest, LeaverWaitsForALeaderThatCanStoreItsDeparture) {
  Job& job = cluster_.Start(2);
  SetLease(false);
  job[1].Leave();
  cluster_.Wait(seconds(12));
  SetLease(true);
  cluster_.store_failure = Error{ErrorKind::kUnavailable, "it is full"};
  cluster_.Wait(seconds(1));
  EXPECT_FALSE(job[1].session.closed());
  cluster_.store_failure.reset();
  cluster_.Restart();
  cluster_.Wait(seconds(30));
  EXPECT_TRUE(job[1].session.closed());
  EXPECT_THAT(job[0].failures, IsEmpty());
}

TEST_F(OutageTest, ErrorsOfAFailedEpochAreNotCountedAsRounds) {
  Job& job = cluster_.Start(3);
  ASSERT_TRUE(CarriesOn(job));
  job[2].Kill();
  cluster_.Wait(seconds(1));
  // The next coordinator gives up on rank 0 before it learns why the epoch had failed.
  job[0].unreachable = job[1].unreachable = true;
  cluster_.Restart();
  Worker& third = cluster_.Add(2, 3);
  cluster_.Wait(seconds(5));
  job[1].unreachable = false;
  job[1].deaf = true;
  cluster_.Wait(seconds(6));
  job[1].deaf = false;
  job[1].BreakStream();
  cluster_.Wait(seconds(1));
  job[1].Call(Barrier());
  ASSERT_TRUE(Failed(job[1], {ErrorKind::kMembershipChanged, {0}, {}}));
  cluster_.Restart();
  job[0].Kill();
  cluster_.Add(0, 3);
  job[1].Join();
  cluster_.Wait(seconds(1));
  ASSERT_TRUE(third.ok());
  EXPECT_EQ(third.session.joined().committed_rounds(), 1U);
}

TEST_F(OutageTest, ReplayedErrorThatIsMalformedReachesNobody) {
  Job& job = cluster_.Start(2);
  job[0].unreachable = job[1].unreachable = true;
  cluster_.Restart();
  job[1].deaf = true;  // To the Recall.
  v1::Memory memory;
  memory.mutable_failure()->set_kind(v1::ERROR_KIND_ORDER);
  memory.mutable_failure()->set_message("\x1b[2J");
  v1::WorkerMessage replay;
  replay.mutable_replay()->set_part(memory.SerializeAsString());
  replay.mutable_replay()->set_last(true);
  job[1].unreachable = false;
  cluster_.Wait(seconds(1));
  job[1].Inject(replay);
  job[0].unreachable = false;
  cluster_.Wait(seconds(1));
  job[0].Call(Barrier());
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kMembershipChanged, {1}, {"an error is malformed"}}));
}

TEST_F(OutageTest, WorkerThatHungUpOnAPausedCoordinatorHasTimeToComeBack) {
  Job& job = cluster_.Start(2);
  job[1].BreakStream();
  ASSERT_EQ(job[1].streams_opened, 2);
  job[1].unreachable = true;
  job[1].BreakStream();  // In the instant of its Join.
  cluster_.Wait(seconds(8));
  job[1].unreachable = false;
  cluster_.Wait(seconds(1));
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(OutageTest, EvictionInATakeoverIsStoredBeforeTheSurvivorsHearOfIt) {
  Job& job = cluster_.Start(2);
  job[1].unreachable = true;
  cluster_.Restart();
  cluster_.store_failure = Error{ErrorKind::kUnavailable, "it is full"};
  cluster_.Wait(seconds(15));
  EXPECT_THAT(job[0].failures, IsEmpty());
  cluster_.store_failure.reset();
  cluster_.Wait(seconds(1));
  EXPECT_EQ(job[0].failures.size(), 1U);
}

TEST_F(OutageTest, MemoryOfSeveralPartsIsReplayedWhole) {
  Job& job = cluster_.Start(2);
  for (const char* key : {"a", "b", "c"}) job[0].SetKey(key, std::string(900000, *key));
  cluster_.Restart();
  for (const char* key : {"a", "b", "c"}) {
    job[1].GetKey(key);
    EXPECT_TRUE(job[1].answer.value().value == std::string(900000, *key)) << key;
  }
}

TEST_F(OutageTest, NewestLayoutGoesOnAfterOlderOnesWereDropped) {
  Job& job = cluster_.Start(2);
  const auto declare = [&] {
    for (Worker& worker : job) worker.Declare({{.name = "w", .shape = {1}, .replicas = 2}});
    return job[0].answer.value().result.declared().layout();
  };
  for (int count = 0; count < 300; ++count) declare();
  cluster_.Restart();
  for (Worker& worker : job) worker.Step({{3}});
  EXPECT_EQ(job[0].step().norm(), 3);
  EXPECT_EQ(declare(), 301U);
}

class PoolOutageTest : public OutageTest {
 protected:
  static bool Finished(const Worker& worker) {
    return Failed(worker, {ErrorKind::kFinished, {}, {}});
  }
};

TEST_F(PoolOutageTest, SpareWhoseGoodbyeIsLostIsToldAgain) {
  Worker& member = cluster_.AddToPool(1, 1);
  Worker& spare = cluster_.AddToPool(1, 1);
  spare.deaf = true;
  member.Leave();
  spare.deaf = false;
  cluster_.Wait(seconds(10));
  EXPECT_TRUE(Finished(spare));
  EXPECT_TRUE(cluster_.AddToPool(1, 1).ok());  // A new job may have the name.
}

TEST_F(PoolOutageTest, SpareThatIsLateToTheNextLeaderIsToldOfTheEnd) {
  Worker& member = cluster_.AddToPool(1, 1);
  Worker& spare = cluster_.AddToPool(1, 1);
  spare.unreachable = true;
  cluster_.Restart();
  member.Leave();
  ASSERT_TRUE(cluster_.store.at("run1").has_finished());
  spare.unreachable = false;
  cluster_.Wait(seconds(1));
  EXPECT_TRUE(Finished(spare));
}

TEST_F(PoolOutageTest, NewcomerDoesNotEvictMembersThatAreAllBusyAfterABoundary) {
  Worker& member = cluster_.AddToPool(1, 2);
  cluster_.Wait(seconds(2));
  Worker& newcomer = cluster_.AddToPool(1, 2);
  member.Call(Barrier());
  ASSERT_TRUE(member.session.ending());
  cluster_.Wait(minutes(30), seconds(1));
  EXPECT_THAT(member.failures, IsEmpty());
  member.Join();
  EXPECT_TRUE(newcomer.ok());
  EXPECT_EQ(newcomer.session.joined().world_size(), 2);
  EXPECT_EQ(newcomer.session.newcomers(), 0);
}

}  // namespace
}  // namespace gradcoord::test
