// Waits in the engine: whom the coordinator names, from what the ranks report.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>

#include "gradcoord/proto/convert.h"
#include "server/cluster.h"

namespace gradcoord::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class HoldUpTest : public testing::Test {
 protected:
  HoldUpTest() {
    for (Worker& worker : job_) worker.reporter.SetPhase(Phase::kBackward);
  }

  // A look finds the rank in that collective, or in none.
  void See(int rank, std::optional<OpenCollective> collective, Sighting sighting = {}) {
    sighting.marks = job_[rank].reporter.marks();
    sighting.sees_waits = true;
    if (collective) sighting.entered[collective->group] = collective->number;
    sighting.collective = std::move(collective);
    job_[rank].reporter.Saw(std::move(sighting));
  }

  void Wait(int count) { cluster_.Wait(seconds(count), milliseconds(250)); }

  testing::AssertionResult EpochFailed(const Expected& expected) {
    return Is(cluster_.Status().failure(), expected);
  }

  void ExpectNoAlarm() {
    for (const Worker& worker : job_) {
      EXPECT_THAT(worker.failures, IsEmpty()) << worker.failures[0].message;
      EXPECT_THAT(worker.warnings, IsEmpty()) << worker.warnings[0].message;
    }
  }

  static v1::Failure TimedOut() {
    v1::Failure failure;
    failure.set_reason("timed out in the engine");
    failure.set_source(v1::Failure::SOURCE_ENGINE_TIMEOUT);
    return failure;
  }

  const OpenCollective of_all_{"0", {}, 7, "all_reduce"};
  Cluster cluster_{{.stall_warning = seconds(10),
                    .stall_timeout = seconds(30),
                    .max_job_bytes = 40000,
                    .busy_timeout = seconds(200)}};
  Job& job_ = cluster_.Start(4);
};

TEST_F(HoldUpTest, WaitsAreFollowedThroughSubgroupsAndRounds) {
  job_[0].Call(Barrier());
  See(1, OpenCollective{"tp", {1, 2}, 4, "all_gather"});
  See(2, OpenCollective{"dp", {2, 3}, 9, "reduce_scatter"});
  Wait(15);
  EXPECT_THAT(cluster_.Status().hold_up().behind(), ElementsAre(3));
  ASSERT_EQ(job_[1].warnings.size(), 1);
  EXPECT_THAT(job_[1].warnings[0].ranks, ElementsAre(3));
  Wait(20);
  EXPECT_TRUE(Failed(job_[0], {ErrorKind::kStall, {3}, {"node3", "other groups", "\"backward\""}}));
}

TEST_F(HoldUpTest, RankThatIsThroughTheCollectiveIsNotBehind) {
  for (const int rank : {1, 2}) See(rank, of_all_);
  See(0, {}, {.entered = {{"0", 7}}});
  See(3, {}, {.entered = {{"0", 6}}});
  Wait(35);
  EXPECT_TRUE(EpochFailed({ErrorKind::kStall, {3}, {"all_reduce"}}));
}

TEST_F(HoldUpTest, RanksInDifferentCollectivesAreToldApartAtOnce) {
  for (const int rank : {0, 1, 3}) See(rank, of_all_);
  See(2, OpenCollective{"0", {}, 7, "all_gather"});
  Wait(3);
  EXPECT_TRUE(EpochFailed({ErrorKind::kOrder, {2}, {"all_gather", "all_reduce", "collective 7"}}));
}

TEST_F(HoldUpTest, RoundAndCollectiveAreCrossedOnlyIfTheRankHasNotEnteredBoth) {
  for (const int rank : {0, 1, 3}) See(rank, of_all_);
  job_[2].Call(Barrier("skipped"));
  See(2, {}, {.entered = {{"0", 7}}});
  Wait(5);
  ExpectNoAlarm();
  See(2, {}, {.entered = {{"0", 6}}});
  Wait(2);
  EXPECT_TRUE(Failed(job_[2], {ErrorKind::kOrder, {2}, {"skipped", "all_reduce"}}));
}

TEST_F(HoldUpTest, CollectiveThatAllAreInHangsFromWhenTheLastCameAndBlamesNobody) {
  job_[3].reporter.SetPhase(Phase::kCheckpoint);
  for (const int rank : {0, 1, 2}) See(rank, of_all_);
  Wait(100);
  See(3, of_all_);
  Wait(9);
  ExpectNoAlarm();
  Wait(23);
  EXPECT_TRUE(EpochFailed({ErrorKind::kStall, {}, {"no rank is behind"}}));
}

TEST_F(HoldUpTest, RankThatComesLateToAnOldRoundIsNoDeadlockWithAReportThatIsOutOfDate) {
  job_[1].reporter.SetPhase(Phase::kEvaluation);
  See(0, OpenCollective{"tp", {0, 1}, 5, "all_reduce"});
  for (const int rank : {2, 3}) job_[rank].Call(Barrier());
  Wait(100);
  job_[1].Call(Barrier());
  Wait(1);
  job_[0].Call(Barrier());
  EXPECT_TRUE(AllOk(job_));
  ExpectNoAlarm();
}

TEST_F(HoldUpTest, BarrierBetweenStepsWaitsUntilTheBusyTimeout) {
  for (Worker& worker : job_) worker.reporter.SetPhase(Phase::kOther);
  for (const int rank : {1, 2, 3}) See(rank, of_all_, {.at_barrier = true});
  Wait(195);
  ExpectNoAlarm();
  Wait(10);
  EXPECT_TRUE(EpochFailed({ErrorKind::kStall, {0}, {"--busy-timeout"}}));
}

TEST_F(HoldUpTest, HangAfterALongPhaseIsCalledAHang) {
  job_[3].reporter.SetPhase(Phase::kEvaluation);
  for (const int rank : {0, 1, 2}) See(rank, of_all_);
  Wait(100);
  job_[3].reporter.SetPhase(Phase::kData);
  Wait(33);
  EXPECT_TRUE(EpochFailed({ErrorKind::kStall, {3}, {"\"data\"", "--stall-timeout"}}));
}

TEST_F(HoldUpTest, RankThatWaitsForAKeyDoesNotHang) {
  job_[0].Call(Barrier());
  job_[1].Call(Barrier());
  job_[2].GetKey("address");
  Wait(35);
  EXPECT_TRUE(EpochFailed({ErrorKind::kStall, {3}, {}}));
}

TEST_F(HoldUpTest, EngineTimeoutInARoundNamesTheRankThatNeverCame) {
  for (const int rank : {0, 1, 3}) See(rank, of_all_);
  Wait(8);
  v1::Contribution abort;
  *abort.mutable_failure() = TimedOut();
  job_[0].Call(abort);
  See(1, {});
  Wait(2);
  EXPECT_TRUE(Failed(job_[0], {ErrorKind::kStall, {2}, {"timed out on rank 0", "node2"}}));
}

TEST_F(HoldUpTest, EngineTimeoutThatEndsARankNamesTheRankThatNeverCame) {
  for (const int rank : {0, 1, 3}) See(rank, of_all_);
  Wait(8);
  job_[0].Leave(TimedOut());
  EXPECT_TRUE(Is(cluster_.Status().history().cause().error(), {ErrorKind::kStall, {2}, {}}));
}

TEST_F(HoldUpTest, EngineTimeoutThatAllWaitedForBlamesNoOtherRank) {
  for (Worker& worker : job_) worker.reporter.EnterEngine();
  Wait(8);
  for (Worker& worker : job_) worker.reporter.LeaveEngine();
  Wait(1);
  job_[0].Leave(TimedOut());
  const v1::JobHistory::Cause cause = cluster_.Status().history().cause();
  EXPECT_TRUE(cause.is_symptom());
  EXPECT_THAT(cause.error().ranks(), ElementsAre(0));
}

TEST_F(HoldUpTest, SymptomsDoNotCountBesideARealFault) {
  for (Worker& worker : job_) {
    v1::Contribution abort;
    proto::SetFailure(abort, ErrorKind::kArgument, worker.rank == 2 ? "bad batch" : "peer closed",
                      worker.rank == 2 ? FailureSource::kOwn : FailureSource::kEngine);
    worker.Call(abort);
  }
  EXPECT_TRUE(AllFailed(job_, {ErrorKind::kArgument, {2}, {"bad batch"}}));
}

TEST_F(HoldUpTest, ReportsWithNoRoomKeepToTheirShareAndStillTellWhoWaits) {
  const size_t before = cluster_.coordinator.bytes_held();
  OpenCollective wide = of_all_;
  wide.ranks.resize(700);
  std::iota(wide.ranks.begin(), wide.ranks.end(), 0);
  for (const int rank : {0, 1, 3}) See(rank, wide);
  Wait(5);
  EXPECT_GT(cluster_.coordinator.bytes_held(), before);
  EXPECT_LE(cluster_.coordinator.bytes_held(), before + 10000);
  Wait(30);
  EXPECT_TRUE(EpochFailed({ErrorKind::kStall, {2}, {}}));
}

TEST_F(HoldUpTest, OversizedStackAndReportAreNotKept) {
  job_[0].frozen = true;
  cluster_.coordinator.WantStacks("run1", cluster_.now());
  const size_t before = cluster_.coordinator.bytes_held();
  v1::WorkerMessage message;
  message.mutable_heartbeat()->set_stack(std::string(4097, 's'));
  v1::Progress& progress = *message.mutable_heartbeat()->mutable_progress();
  progress.set_epoch(1);
  progress.set_step(12);
  progress.mutable_wait()->set_call(std::string(20000, 'c'));
  job_[0].Inject(message);
  EXPECT_LT(cluster_.coordinator.bytes_held(), before + 1000);
  Wait(3);
  v1::StatusRequest request;
  request.set_job("run1");
  request.set_stacks(true);
  const v1::JobStatus status = cluster_.coordinator.Status(request, cluster_.now()).jobs(0);
  EXPECT_EQ(status.members(0).step(), 12);
  EXPECT_THAT(status.hold_up().message(), HasSubstr("in the engine for"));
  ASSERT_EQ(status.stacks_size(), 1);
  EXPECT_EQ(status.stacks(0).frames(), "");
}

}  // namespace
}  // namespace gradcoord::test
