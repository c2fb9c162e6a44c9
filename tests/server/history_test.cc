// A job's history, and the post-mortems of those that have ended.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "server/cluster.h"

namespace gradcoord::test {
namespace {

v1::Failure Crashed(const std::string& reason) {
  v1::Failure failure;
  failure.set_reason(reason);
  return failure;
}

std::vector<std::string> EndedNames(const Cluster& cluster) {
  std::vector<std::string> names;
  const v1::StatusReply status = cluster.coordinator.Status({}, cluster.now());
  for (const v1::JobStatus& job : status.ended()) names.push_back(job.name());
  return names;
}

TEST(History, StaysSmallAndKeepsTheFirstStepsThatWereNotFinite) {
  Cluster cluster;
  Job& job = cluster.Start(40, "run1", std::string(250, 'h'));
  const std::string name(200, 'w');
  for (int epoch = 1; epoch <= 30; ++epoch) {
    for (Worker& worker : job) worker.Declare({{name, {40}, worker.rank, 40}});
    for (Worker& worker : job) {
      worker.Finish([&](v1::Step& step) {
        step.set_maximum(INFINITY);
        step.set_nonfinite_partition(name);
      });
    }
    ASSERT_TRUE(AllOk(job));
    for (Worker& worker : job) worker.Join();
  }
  job[0].Leave(Crashed(std::string(100000, 'x')));
  const v1::JobHistory history = cluster.Status().history();
  EXPECT_LT(history.ByteSizeLong(), 16384);
  EXPECT_EQ(history.nonfinite_steps(), 30);
  std::vector<int64_t> numbers;
  for (const v1::JobHistory::Step& step : history.nonfinite()) numbers.push_back(step.number());
  EXPECT_THAT(numbers, testing::ElementsAre(1, 2, 3, 4, 27, 28, 29, 30));
  EXPECT_EQ(history.epochs().rbegin()->number(), 31);
  EXPECT_EQ(history.cause().after_step(), 30);
}

TEST(History, StepsHaveTheirOwnNumbersAndARehearsalIsNone) {
  Cluster cluster;
  Worker& worker = cluster.StartWithLayout(1)[0];
  worker.Finish([](v1::Step& step) { step.set_rehearsal(true); });
  EXPECT_TRUE(cluster.Status().history().steps().empty());
  worker.reporter.SetStep(500);
  for (int i = 0; i < 2; ++i) worker.Finish();
  EXPECT_EQ(cluster.Status().history().epochs(0).first_step(), 500);
  EXPECT_EQ(cluster.Status().history().epochs(0).last_step(), 501);
}

TEST(History, JobThatDiesWithItsCoordinatorHasFailed) {
  Cluster cluster({}, /*stored=*/true);
  for (Worker& worker : cluster.Start(2)) worker.frozen = true;
  cluster.Restart();
  cluster.Wait(minutes(11), seconds(1));
  EXPECT_EQ(cluster.Status().history().outcome(), v1::JobHistory::OUTCOME_FAILED);
  EXPECT_TRUE(Is(cluster.Status().history().cause().error(),
                 {ErrorKind::kMembershipChanged, {0, 1}, {"did not reconnect"}}));
}

TEST(History, OnlyTheOldestGoWhenManyJobsEndAtOnce) {
  Cluster cluster({.keep_ended = 2}, /*stored=*/true);
  for (const char* name : {"a", "b", "c"}) cluster.Start(1, name)[0].Kill();
  cluster.Wait(seconds(1));
  EXPECT_THAT(EndedNames(cluster), testing::UnorderedElementsAre("b", "c"));
  EXPECT_EQ(cluster.store.size(), 2);
}

TEST(History, NoneIsKeptIfNoneIsWanted) {
  Cluster cluster({.keep_ended = 0}, /*stored=*/true);
  cluster.Start(1)[0].Leave();
  EXPECT_TRUE(cluster.store.empty());
  EXPECT_EQ(cluster.Status().name(), "");
}

TEST(History, FinishedRecordOfACoordinatorThatKeptNoneStaysReadableUnderOneThatDoes) {
  Cluster first({.keep_ended = 0}, /*stored=*/true);
  first.AddToPool(1, 1).Leave();
  Cluster second({}, /*stored=*/true);
  second.store = first.store;
  second.Restart();
  second.Wait(minutes(11), seconds(10));
  EXPECT_FALSE(second.store.at("run1").has_finished());
  EXPECT_EQ(server::Coordinator::Check(second.store.at("run1")), std::nullopt);
}

TEST(History, RecordWithLittleRoomLosesItsMembersBeforeItsPostMortem) {
  Cluster cluster({}, /*stored=*/true, /*max_record_bytes=*/1500);
  Job& job = cluster.Start(4, "run1", std::string(200, 'h'));
  job[1].Leave(Crashed(std::string(400, 'x')));
  cluster.Wait(seconds(1));
  EXPECT_FALSE(cluster.store.at("run1").has_history());
  for (Worker& worker : job) worker.Leave();
  EXPECT_LE(cluster.store.at("run1").ByteSizeLong(), 1500);
  cluster.Restart();
  EXPECT_TRUE(Is(cluster.Status().history().cause().error(),
                 {ErrorKind::kMembershipChanged, {1}, {"xxx"}}));
}

}  // namespace
}  // namespace gradcoord::test
