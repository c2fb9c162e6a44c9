// Jobs whose members come and go.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "server/cluster.h"

namespace gradcoord::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr ErrorKind kChanged = ErrorKind::kMembershipChanged;

class ElasticTest : public testing::Test {
 protected:
  // Two workers of a pool of `min` to three, in epoch 1.
  void StartTwo(int min = 1) {
    a_ = &cluster_.AddToPool(min, 3);
    b_ = &cluster_.AddToPool(min, 3);
    cluster_.Wait(seconds(1));
    ASSERT_TRUE(a_->ok() && b_->ok());
  }

  void Declare() {
    for (Worker* worker : {a_, b_}) worker->Declare({{.name = "w", .shape = {1}, .replicas = 2}});
  }

  void Step() {
    for (Worker* worker : {a_, b_}) worker->Step({{3}});
  }

  Cluster cluster_;
  Worker* a_ = nullptr;
  Worker* b_ = nullptr;
};

TEST_F(ElasticTest, FirstEpochGathersArrivalsUnlessItIsFull) {
  Worker& first = cluster_.AddToPool(1, 3);
  cluster_.Wait(milliseconds(900));
  Worker& second = cluster_.AddToPool(1, 3);
  cluster_.Wait(milliseconds(900));
  EXPECT_TRUE(first.waiting());
  Worker& third = cluster_.AddToPool(1, 3);
  ASSERT_TRUE(first.ok() && second.ok() && third.ok());
  EXPECT_EQ(second.joined().rank(), 1);
  EXPECT_EQ(third.joined().world_size(), 3);
  EXPECT_THAT(third.holders(), IsEmpty());
}

TEST_F(ElasticTest, NewcomerIsAdmittedAfterAStepThatAllHearOf) {
  StartTwo();
  Declare();
  Step();
  Worker& newcomer = cluster_.AddToPool(1, 3);
  for (Worker* worker : {a_, b_}) worker->Call(Barrier());
  EXPECT_FALSE(a_->session.ending());
  Step();
  EXPECT_EQ(b_->step().norm(), 3);
  EXPECT_TRUE(a_->session.ending() && b_->session.ending());

  for (Worker* worker : {a_, b_}) worker->Call(Sum({1}));
  EXPECT_THAT(a_->values(), ElementsAre(2));
  b_->Join(2);
  cluster_.Wait(seconds(5));
  EXPECT_THAT(a_->failures, IsEmpty());
  a_->Join(2);
  ASSERT_TRUE(newcomer.ok());
  EXPECT_EQ(newcomer.joined().rank(), 2);
  EXPECT_EQ(b_->joined().rank(), 1);
  EXPECT_THAT(newcomer.holders(), ElementsAre(0, 1));
  EXPECT_EQ(newcomer.joined().progress(), 2U);
  EXPECT_EQ(newcomer.joined().committed_rounds(), 5U);
  EXPECT_FALSE(a_->session.ending());
}

TEST_F(ElasticTest, LoopThatIgnoresTheEndingGetsMembershipChangedNext) {
  StartTwo();
  cluster_.AddToPool(1, 3);
  for (Worker* worker : {a_, b_}) worker->Call(Sum({1}));
  EXPECT_THAT(a_->values(), ElementsAre(2));
  for (Worker* worker : {a_, b_}) worker->Call(Sum({1}));
  EXPECT_TRUE(Failed(*a_, {kChanged, {}, {"its members change"}}));
  EXPECT_TRUE(Failed(*b_, {kChanged, {}, {"its members change"}}));
}

TEST_F(ElasticTest, RankThatAsksToLeaveFinishesItsStepAndASpareTakesOver) {
  StartTwo(2);
  Declare();
  a_->session.RequestLeave();
  Step();
  ASSERT_TRUE(a_->ok() && b_->session.ending());
  a_->Leave();
  EXPECT_THAT(b_->failures, IsEmpty());
  b_->Join(1);
  cluster_.Wait(minutes(20), seconds(1));
  EXPECT_THAT(cluster_.Status().waiting_for(), HasSubstr("1 more worker"));
  Worker& newcomer = cluster_.AddToPool(2, 3);
  ASSERT_TRUE(b_->ok() && newcomer.ok());
  EXPECT_EQ(b_->joined().rank(), 0);
  EXPECT_THAT(newcomer.holders(), ElementsAre(0));
}

TEST_F(ElasticTest, SpareWaitsWithoutDisturbingAndIsToldOfTheEnd) {
  Worker& member = cluster_.AddToPool(1, 1);
  Worker& spare = cluster_.AddToPool(1, 1);
  member.Call(Barrier());
  EXPECT_TRUE(member.ok() && !member.session.ending() && spare.waiting());
  EXPECT_EQ(cluster_.Status().state(), v1::JobStatus::STATE_RUNNING);
  EXPECT_EQ(cluster_.Status().unranked_size(), 1);
  member.Leave();
  EXPECT_TRUE(Failed(spare, {ErrorKind::kFinished, {}, {"run1"}}));
  EXPECT_EQ(cluster_.Status().state(), v1::JobStatus::STATE_ENDED);
}

TEST_F(ElasticTest, DeathFailsTheStepAndTheSurvivorGoesOnAtOnce) {
  StartTwo();
  b_->Call(Sum({1}));
  a_->Kill();
  cluster_.Wait(milliseconds(550));
  EXPECT_TRUE(Failed(*b_, {kChanged, {0}, {"died"}}));
  b_->Join(7);
  ASSERT_TRUE(b_->ok());
  EXPECT_EQ(b_->joined().world_size(), 1);
  EXPECT_EQ(b_->joined().rank(), 0);
  EXPECT_EQ(b_->joined().progress(), 7U);
}

TEST_F(ElasticTest, WorkerThatWasEvictedHoldsNothingWhileASurvivorDoes) {
  StartTwo(2);
  a_->frozen = true;
  cluster_.Wait(seconds(11));
  b_->Join(4);
  a_->frozen = false;
  cluster_.Wait(seconds(1));
  a_->Join(5);
  ASSERT_TRUE(a_->ok());
  EXPECT_EQ(a_->joined().rank(), 1);
  EXPECT_THAT(a_->holders(), ElementsAre(0));
  EXPECT_EQ(a_->joined().progress(), 4U);
}

TEST_F(ElasticTest, StateOutlivesTheEvictionOfEveryMember) {
  StartTwo(2);
  a_->frozen = b_->frozen = true;
  cluster_.Wait(minutes(1));
  a_->frozen = b_->frozen = false;
  cluster_.Wait(seconds(1));
  a_->Join(4);
  b_->Join(5);
  cluster_.Wait(seconds(1));
  EXPECT_EQ(b_->epoch(), 2U);
  EXPECT_EQ(b_->joined().rank(), 0);
  EXPECT_THAT(b_->holders(), ElementsAre(0));
}

TEST_F(ElasticTest, WorkerThatWakesAfterTheEndDoesNotStartTheJobAgain) {
  StartTwo();
  a_->frozen = true;
  cluster_.Wait(seconds(11));
  b_->Join(1);
  b_->Leave();
  a_->frozen = false;
  cluster_.Wait(seconds(1));
  a_->Join(1);
  EXPECT_TRUE(Failed(*a_, {ErrorKind::kFinished, {}, {}}));
}

TEST_F(ElasticTest, MemberThatNeverRejoinsIsEvictedAsAStall) {
  StartTwo();
  b_->Join(1);
  cluster_.Wait(minutes(9), seconds(1));
  EXPECT_TRUE(b_->waiting());
  cluster_.Wait(minutes(2), seconds(1));
  EXPECT_EQ(b_->joined().world_size(), 1);
}

TEST_F(ElasticTest, AbandonedJobKeepsItsEpochsRisingAndThenEnds) {
  StartTwo();
  a_->Kill();
  b_->Kill();
  cluster_.Wait(minutes(5), seconds(1));
  Worker& next = cluster_.AddToPool(1, 3);
  cluster_.Wait(seconds(1));
  EXPECT_EQ(next.epoch(), 2U);
  next.Kill();
  cluster_.Wait(minutes(11), seconds(1));
  EXPECT_EQ(cluster_.Status().state(), v1::JobStatus::STATE_ENDED);
  EXPECT_EQ(cluster_.coordinator.bytes_held(), 0U);
}

TEST_F(ElasticTest, OtherSizeIsRefusedUnlessNobodyIsLeft) {
  StartTwo();
  EXPECT_TRUE(Failed(cluster_.AddToPool(1, 4), {ErrorKind::kJoin, {}, {"max_workers=3"}}));
  EXPECT_TRUE(Failed(cluster_.Add(0, 1), {ErrorKind::kJoin, {0}, {"world_size=1"}}));
  EXPECT_TRUE(
      Failed(cluster_.AddToPool(3, 2, "other"), {ErrorKind::kJoin, {}, {"min_workers is 3"}}));
  a_->Kill();
  b_->Kill();
  cluster_.Wait(seconds(1));
  EXPECT_TRUE(cluster_.Add(0, 1).ok());
}

TEST_F(ElasticTest, RestartedRankOfAFixedJobLearnsWhoHoldsTheState) {
  Job& job = cluster_.Start(3);
  job[1].Kill();
  cluster_.Wait(seconds(1));
  job[0].Join(9);
  job[2].Join(9);
  Worker& restarted = cluster_.Add(1, 3);
  EXPECT_THAT(restarted.holders(), ElementsAre(0, 2));
  EXPECT_EQ(restarted.joined().run(), job[0].joined().run());
}

}  // namespace
}  // namespace gradcoord::test
