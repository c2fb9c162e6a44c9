#include "server/cluster.h"

namespace gradcoord::test {
namespace {

class SessionTest : public testing::Test {
 protected:
  Cluster cluster;
  Job& job = cluster.Start(2);
};

TEST_F(SessionTest, JoinThatTimesOutNamesTheRanksThatNeverCame) {
  Worker& worker = cluster.Add(cluster.Identity(1, 4, "late"), seconds(5));
  cluster.Add(2, 4, "late");
  cluster.Wait(milliseconds(4950));
  EXPECT_TRUE(worker.waiting());
  cluster.Wait(milliseconds(50));
  EXPECT_TRUE(Failed(worker, {ErrorKind::kUnavailable, {}, {"\"late\"", "5 s", "ranks 0, 3"}}));
}

TEST_F(SessionTest, JoinWithNoCoordinatorBacksOffAndThenNamesTheAddress) {
  job[0].unreachable = true;
  job[0].BreakStream();
  job[0].Join();
  cluster.Wait(minutes(5));
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kUnavailable, {}, {"coordinator:7000", "refused"}}));
  EXPECT_LT(job[0].streams_opened, 300 * 5 + 10);
  EXPECT_GT(job[0].streams_opened, 300 * 2);
}

TEST_F(SessionTest, JoinKeptOutByAHolderThatMayReconnectSaysSoAndNotCheckTheAddress) {
  job[1].Kill();
  Worker& restarted = cluster.Add(cluster.Identity(1, 2), milliseconds(200));
  cluster.Wait(milliseconds(200));
  ASSERT_TRUE(Failed(restarted, {ErrorKind::kUnavailable, {}, {"already held"}}));
  EXPECT_EQ(restarted.answer->error->message.find("Check the address"), std::string::npos);
}

TEST_F(SessionTest, BrokenStreamResendsThePendingCallWhichCountsOnce) {
  job[0].Call(Sum({1}));
  job[0].BreakStream();
  job[1].Call(Sum({2}));
  EXPECT_EQ(job[0].values(), std::vector{3.0});
  EXPECT_TRUE(job[0].failures.empty());
}

TEST_F(SessionTest, CallMadeWithNoStreamGoesOutWithinTheGrace) {
  job[0].unreachable = true;
  job[0].BreakStream();
  for (Worker& worker : job) worker.Call(Sum({1}));
  cluster.Wait(milliseconds(200));
  EXPECT_TRUE(job[0].session.reconnecting());
  job[0].unreachable = false;
  cluster.Wait(milliseconds(250));
  EXPECT_EQ(job[0].values(), std::vector{2.0});
  EXPECT_FALSE(job[0].session.reconnecting());
}

TEST_F(SessionTest, StreamThatGoesQuietIsReplacedBeforeTheRankIsLost) {
  job[0].deaf = true;
  for (Worker& worker : job) worker.Call(Sum({1}));
  cluster.Wait(milliseconds(7450));
  EXPECT_EQ(job[0].streams_opened, 1);
  job[0].frozen = true;  // So that no heartbeat is answered on the old stream.
  cluster.Wait(milliseconds(50));
  job[0].deaf = job[0].frozen = false;
  cluster.Wait(milliseconds(50));
  EXPECT_EQ(job[0].streams_opened, 2);
  EXPECT_EQ(job[0].values(), std::vector{2.0});
}

TEST_F(SessionTest, CoordinatorLostForGoodEndsTheCallWithAnUnknownOutcome) {
  job[0].Call(Sum({1}));
  job[0].unreachable = true;
  job[0].BreakStream();
  cluster.Wait(minutes(5));
  const Expected expected{ErrorKind::kUnavailable, {}, {"coordinator:7000", "outcome is unknown"}};
  EXPECT_TRUE(Failed(job[0], expected));
  EXPECT_EQ(job[0].failures.size(), 1);
}

TEST_F(SessionTest, ReturnAfterTheGraceFailsEveryCallUntilRejoin) {
  job[0].unreachable = true;
  job[0].BreakStream();
  cluster.Wait(seconds(1));
  job[0].unreachable = false;
  cluster.Wait(seconds(1));
  job[0].SetKey("k", "v");
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kMembershipChanged, {0}, {"rejoin"}}));
  EXPECT_EQ(job[0].failures.size(), 1);
  for (Worker& worker : job) worker.Join();
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(SessionTest, EpochNumbersRiseEvenIfTheCoordinatorHasForgottenTheJob) {
  for (Worker& worker : job) worker.Kill();
  cluster.Wait(seconds(1));
  ASSERT_EQ(cluster.Status().state(), v1::JobStatus::STATE_ENDED);
  Worker& fresh = cluster.Add(0, 2);
  job[1].frozen = false;
  job[1].Join();
  EXPECT_EQ(fresh.epoch(), 2);
}

TEST_F(SessionTest, LostAlarmIsRepeatedOnTheNextStreamAndFiresOnce) {
  job[1].deaf = true;
  job[0].Call(Abort("out of memory"));
  cluster.Wait(seconds(2));
  job[1].deaf = false;
  job[1].BreakStream();
  job[1].BreakStream();
  ASSERT_EQ(job[1].failures.size(), 1);
  EXPECT_TRUE(Is(job[1].failures[0], {ErrorKind::kArgument, {0}, {"out of memory"}}));
}

TEST_F(SessionTest, CallOnAGroupOfAnOldEpochFailsWithoutUsingARound) {
  for (Worker& worker : job) worker.Join();
  v1::Contribution old = Barrier();
  old.mutable_round()->set_epoch(1);
  job[0].Call(old);
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kMembershipChanged, {0}, {"epoch 1", "epoch 2"}}));
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(SessionTest, WaitForAKeyTimesOutAndItsLateValueAnswersNoOtherCall) {
  job[0].GetKey("a", seconds(2));
  cluster.Wait(seconds(2));
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kUnavailable, {}, {"\"a\""}}));
  job[0].Call(Barrier());
  job[1].SetKey("a", "late");
  EXPECT_TRUE(job[0].waiting());
}

TEST_F(SessionTest, LeaveFailsTheCallInProgressAndAllLaterOnes) {
  job[0].Call(Barrier());
  job[0].Leave();
  EXPECT_TRUE(job[0].session.closed());
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kUnavailable, {}, {"closed"}}));
  job[0].Join();
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kUnavailable, {}, {"closed"}}));
}

TEST_F(SessionTest, LeaveOverABrokenStreamIsNotTakenForADeath) {
  job[0].unreachable = true;
  job[0].BreakStream();
  job[0].Leave();
  job[0].unreachable = false;
  cluster.Wait(seconds(2));
  EXPECT_EQ(cluster.Status().members(0).state(), v1::MemberStatus::STATE_LEFT);
  EXPECT_TRUE(job[1].failures.empty());
}

TEST_F(SessionTest, LeaveWithNoAnswerGivesUpAfterASecond) {
  job[0].deaf = true;
  job[0].Leave();
  EXPECT_FALSE(job[0].session.closed());
  cluster.Wait(seconds(1));
  EXPECT_TRUE(job[0].session.closed());
}

}  // namespace
}  // namespace gradcoord::test
