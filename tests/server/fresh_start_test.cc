// Workers that must not start a job again: after its end, or while its members are away.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "server/cluster.h"

namespace gradcoord::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class FreshStartTest : public testing::Test {
 protected:
  Worker& Add() { return cluster_.AddToPool(1, 1); }

  v1::Join Identity() {
    v1::Join identity = cluster_.Identity(0, 0);
    identity.set_min_workers(1);
    identity.set_max_workers(1);
    return identity;
  }

  void LoseRecord() {
    cluster_.store.clear();
    cluster_.Restart();
  }

  v1::ErrorKind Verdict(const Worker& worker) const {
    EXPECT_TRUE(worker.ok()) << cluster_.Status().DebugString();
    return worker.joined().no_fresh_start().kind();
  }

  static constexpr v1::ErrorKind kAllowed = v1::ERROR_KIND_UNSPECIFIED;
  Cluster cluster_{{}, /*stored=*/true};
};

TEST_F(FreshStartTest, LatecomersAreToldAcrossRestartsUntilTheNameIsFree) {
  Worker& first = Add();
  EXPECT_EQ(Verdict(first), kAllowed);
  first.Leave();
  cluster_.Restart();
  EXPECT_EQ(cluster_.Status().state(), v1::JobStatus::STATE_ENDED);
  Worker& late = Add();
  EXPECT_TRUE(Is(late.joined().no_fresh_start(), {ErrorKind::kFinished, {}, {"another name"}}));
  late.Kill();
  cluster_.Wait(seconds(1));
  cluster_.Restart();
  Worker& later = Add();
  EXPECT_EQ(Verdict(later), v1::ERROR_KIND_FINISHED);
  later.Leave();
  cluster_.Wait(minutes(11), seconds(1));
  EXPECT_FALSE(cluster_.store.at("run1").has_finished());
  cluster_.Restart();
  EXPECT_EQ(Verdict(Add()), kAllowed);
}

TEST_F(FreshStartTest, JobThatWasResumedIsNoLongerFinished) {
  Add().Leave();
  Worker& resumer = Add();
  resumer.Join(7);
  resumer.Kill();
  cluster_.Wait(seconds(1));
  EXPECT_EQ(Verdict(Add()), kAllowed);
}

TEST_F(FreshStartTest, WithNoCheckpointALatecomerIsRefusedAtOnceUnlessItIsOfANewRun) {
  Add().Leave();
  cluster_.Wait(seconds(5));
  const auto add = [&](std::optional<Time> age) -> Worker& {
    v1::Join identity = Identity();
    identity.set_without_checkpoint(true);
    if (age) identity.set_age_us(age->count());
    return cluster_.Add(identity);
  };
  EXPECT_TRUE(Failed(add(std::nullopt), {ErrorKind::kFinished, {}, {"another name"}}));
  EXPECT_TRUE(Failed(add(seconds(6)), {ErrorKind::kFinished, {}, {}}));
  EXPECT_EQ(Verdict(add(seconds(4))), kAllowed);
}

TEST_F(FreshStartTest, WorkerOfTheNextRunIsNoSpareOfOneThatIsEnding) {
  Worker& fast = cluster_.AddToPool(2, 2);
  Worker& slow = cluster_.AddToPool(2, 2);
  fast.Leave();
  cluster_.Wait(seconds(1));
  v1::Join identity = Identity();
  identity.set_min_workers(2);
  identity.set_max_workers(2);
  identity.set_age_us(0);
  const Worker& next = cluster_.Add(identity);
  slow.Leave();
  cluster_.Wait(seconds(1));
  identity.set_incarnation(identity.incarnation() + 1);
  cluster_.Add(identity);
  cluster_.Wait(seconds(1));
  EXPECT_EQ(Verdict(next), kAllowed);
}

TEST_F(FreshStartTest, SpareThatDidNotHearOfTheEndIsToldByTheNextLeader) {
  Worker& member = Add();
  Worker& spare = Add();
  spare.deaf = true;
  member.Leave();
  cluster_.Restart();
  EXPECT_TRUE(Failed(spare, {ErrorKind::kFinished, {}, {}}));
}

TEST_F(FreshStartTest, FinishedJobsAreBoundedAndCountAgainstNoLimit) {
  for (int job = 0; job < 1030; ++job) {
    Worker& worker = cluster_.AddToPool(1, 1, std::to_string(job));
    ASSERT_TRUE(worker.ok());
    worker.Leave();
    if (job == 5) cluster_.Wait(seconds(1));
  }
  cluster_.Wait(milliseconds(100));
  EXPECT_EQ(cluster_.store.size(), 1024);
  EXPECT_FALSE(cluster_.store.contains("5"));
}

TEST_F(FreshStartTest, MemberThatFinishesForAllLeavesNobodyWaiting) {
  Worker& done = cluster_.AddToPool(2, 2);
  Worker& failed = cluster_.AddToPool(2, 2);
  Worker& spare = cluster_.AddToPool(2, 2);
  failed.Join();
  done.session.MarkFinished();
  done.Leave();
  EXPECT_TRUE(Failed(failed, {ErrorKind::kFinished, {1}, {}}));
  EXPECT_TRUE(Failed(spare, {ErrorKind::kFinished, {}, {}}));
}

TEST_F(FreshStartTest, WithNoRecordASpareWaitsForAMemberThatIsSlowToComeAndToRejoin) {
  Worker& member = Add();
  Worker& spare = Add();
  member.unreachable = true;
  LoseRecord();
  cluster_.Wait(seconds(5));
  member.unreachable = false;
  cluster_.Wait(minutes(5), seconds(1));
  EXPECT_THAT(cluster_.Status().waiting_for(), HasSubstr("1 member from before"));
  ASSERT_EQ(member.failures.size(), 1);
  member.Call(Barrier());
  EXPECT_TRUE(Failed(member, {ErrorKind::kMembershipChanged, {}, {"restarted"}}));
  member.Join(9);
  EXPECT_THAT(member.holders(), ElementsAre(0));
  EXPECT_TRUE(spare.waiting());
}

TEST_F(FreshStartTest, WithNoRecordANewWorkerGivesMembersAMomentToReconnect) {
  Worker& member = Add();
  member.unreachable = true;
  LoseRecord();
  cluster_.coordinator.ExpectWorkers(cluster_.now());
  Worker& newcomer = Add();
  member.unreachable = false;
  cluster_.Wait(seconds(2));
  EXPECT_TRUE(newcomer.waiting());
  member.Kill();
  cluster_.Wait(seconds(1));
  EXPECT_EQ(Verdict(newcomer), kAllowed);
}

TEST_F(FreshStartTest, WithNoRecordAMemberThatClosesStillFinishesTheJob) {
  Worker& member = Add();
  Worker& spare = Add();
  LoseRecord();
  member.Leave();
  EXPECT_TRUE(Failed(spare, {ErrorKind::kFinished, {}, {}}));
  cluster_.Restart();
  EXPECT_EQ(Verdict(Add()), v1::ERROR_KIND_FINISHED);
}

TEST_F(FreshStartTest, WithNoRecordAndNoMemberASpareMayNotStartAndTheStateStillCounts) {
  Worker& member = Add();
  Worker& spare = Add();
  member.frozen = true;
  LoseRecord();
  cluster_.Wait(seconds(11));
  EXPECT_EQ(Verdict(spare), v1::ERROR_KIND_JOIN);
  spare.session.RequestLeave();
  spare.Leave();
  member.frozen = false;
  cluster_.Wait(seconds(1));
  member.Join(9);
  EXPECT_THAT(member.holders(), ElementsAre(0));
}

TEST_F(FreshStartTest, WithNoRecordAMemberThatNeverRejoinsIsGivenUp) {
  Add();
  Worker& spare = Add();
  LoseRecord();
  cluster_.Wait(minutes(11), seconds(1));
  EXPECT_TRUE(spare.ok());
}

}  // namespace
}  // namespace gradcoord::test
