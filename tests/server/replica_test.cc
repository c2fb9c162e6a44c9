#include <cmath>
#include <limits>

#include "server/cluster.h"

namespace gradcoord::test {
namespace {

class ReplicaCheckTest : public testing::Test {
 protected:
  Job& Copies(int count) {
    Job& job = cluster.Start(count);
    for (Worker& worker : job) worker.Declare({{.name = "w", .shape = {1}, .replicas = count}});
    return job;
  }

  // Three copies of a partition of four elements: whole on ranks 0 and 1, halved on 2 and 3.
  Job& MixedCopies() {
    Job& job = cluster.Start(4);
    for (Worker& worker : job) {
      const bool whole = worker.rank < 2;
      worker.Declare({{"w", {4}, whole ? 0 : worker.rank - 2, whole ? 1 : 2, 3}});
    }
    return job;
  }

  static void Step(Job& job, const std::vector<std::vector<double>>& gradients,
                   const StepSettings& settings = {}) {
    for (Worker& worker : job) worker.Step({gradients[worker.rank]}, settings);
  }

  Cluster cluster;
};

TEST_F(ReplicaCheckTest, EqualCopiesCountOnceAndTakeOneTrip) {
  Job& job = Copies(3);
  Step(job, {{7}, {7}, {7}});
  ASSERT_TRUE(AllOk(job));
  EXPECT_EQ(job[0].step().norm(), 7);
  EXPECT_EQ(job[0].inquiries, 0);
}

TEST_F(ReplicaCheckTest, EqualCopiesWithDifferentShardWorldsTakeOneTrip) {
  Job& job = MixedCopies();
  Step(job, {{1, 2, 2, 4}, {1, 2, 2, 4}, {1, 2}, {2, 4}});
  ASSERT_TRUE(AllOk(job));
  EXPECT_EQ(job[0].step().norm(), 5);
  EXPECT_EQ(job[0].inquiries, 0);
}

TEST_F(ReplicaCheckTest, ShardedCopyThatDiffersFromWholeOnesNamesItsHolders) {
  Job& job = MixedCopies();
  Step(job, {{1, 2, 2, 4}, {1, 2, 2, 4}, {1, 2}, {2, 5}});
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kReplica, {2, 3}, {"\"w\"", "node2", "node3"}}));
}

TEST_F(ReplicaCheckTest, DriftOnOneRankNamesItAndFailsOnlyThatStep) {
  Job& job = Copies(3);
  Step(job, {{7}, {8}, {7}}, {.step = 12});
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kReplica, {1}, {"step 12", "\"w\"", "8 on rank 1"}}));
  Step(job, {{7}, {7}, {7}});
  EXPECT_TRUE(AllOk(job));
}

TEST_F(ReplicaCheckTest, DriftWithinTheToleranceTakesASecondTripAndPasses) {
  Job& job = Copies(2);
  Step(job, {{100}, {100.9}});
  EXPECT_TRUE(AllOk(job));
  EXPECT_EQ(job[0].inquiries, 1);
  Step(job, {{100}, {100.9}}, {.replica_tolerance = 0.008});
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kReplica, {0, 1}}));
}

TEST_F(ReplicaCheckTest, DriftTooSmallForSixDigitsStillShowsTwoDifferentNorms) {
  Job& job = Copies(2);
  Step(job, {{1}, {1.000003}}, {.replica_tolerance = 0});
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kReplica, {0, 1}, {"1.000003 on rank 1"}}));
}

TEST_F(ReplicaCheckTest, MissingGradientNamesTheRankAndTheLikelyCause) {
  Job& job = Copies(3);
  Step(job, {{7}, {7}, {}});
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kReplica, {2}, {"0 on rank 2", "no gradient"}}));
}

TEST_F(ReplicaCheckTest, TieNamesAllAndSuggestsDifferentNames) {
  Job& job = Copies(4);
  Step(job, {{7}, {7}, {9}, {9}});
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kReplica, {0, 1, 2, 3}, {"different names"}}));
}

TEST_F(ReplicaCheckTest, OddRanksOnBothSidesOfTheMajorityAreNamed) {
  Job& job = Copies(5);
  Step(job, {{9}, {7}, {7}, {5}, {7}});
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kReplica, {0, 3}, {"ranks 0, 3"}}));
}

TEST_F(ReplicaCheckTest, DriftsThatCancelInThePlainTotalAreCaught) {
  Job& job = cluster.Start(2);
  for (Worker& w : job) w.Declare({{.name = "a", .replicas = 2}, {.name = "b", .replicas = 2}});
  job[0].Step({{3}, {4}});
  job[1].Step({{4}, {3}});
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kReplica, {0, 1}, {"2 partitions"}}));
}

TEST_F(ReplicaCheckTest, DifferenceUnderAMillionthOfTheGlobalNormPasses) {
  Job& job = cluster.Start(2);
  for (Worker& w : job) w.Declare({{.name = "a", .replicas = 2}, {.name = "b", .replicas = 2}});
  job[0].Step({{1}, {9e-7}});
  job[1].Step({{1}, {0}});
  EXPECT_TRUE(AllOk(job));
  job[0].Step({{1}, {2e-6}});
  job[1].Step({{1}, {0}});
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kReplica, {0, 1}, {"\"b\""}}));
}

TEST_F(ReplicaCheckTest, NormsWhoseSquaresAreOutsideFloat64AreCompared) {
  Job& job = Copies(3);
  for (const double scale : {1e300, 1e-300}) {
    Step(job, {{scale}, {scale}, {2 * scale}});
    EXPECT_TRUE(AllFailed(job, {ErrorKind::kReplica, {2}}));
  }
}

TEST_F(ReplicaCheckTest, NanIsReportedAsSuchAndNotAsDrift) {
  Job& job = Copies(3);
  Step(job, {{7}, {std::numeric_limits<double>::quiet_NaN()}, {7}});
  ASSERT_TRUE(AllOk(job));
  EXPECT_FALSE(job[0].step().finite());
  ASSERT_EQ(job[0].step().nonfinite_ranks_size(), 1);
  EXPECT_EQ(job[0].step().nonfinite_ranks(0), 1);
  EXPECT_EQ(job[0].step().nonfinite_partition(), "w");
}

TEST_F(ReplicaCheckTest, WarnPassesAndLooksAgainEveryHundredSteps) {
  Job& job = Copies(2);
  std::vector<int> warned;
  for (int step = 0; step < 250; ++step) {
    Step(job, {{7}, {8}}, {.replica_check = ReplicaCheck::kWarn});
    ASSERT_TRUE(AllOk(job));
    if (job[1].step().warning().find("\"w\"") != std::string::npos) warned.push_back(step);
  }
  EXPECT_EQ(warned, (std::vector{0, 100, 200}));
  EXPECT_EQ(job[0].inquiries, 3);
}

TEST_F(ReplicaCheckTest, OffNeverLooks) {
  Job& job = Copies(2);
  Step(job, {{1}, {7}}, {.replica_check = ReplicaCheck::kOff});
  ASSERT_TRUE(AllOk(job));
  EXPECT_EQ(job[0].step().norm(), 5);
  EXPECT_EQ(job[0].step().warning(), "");
  EXPECT_EQ(job[0].inquiries, 0);
}

TEST_F(ReplicaCheckTest, LostInquiryIsAskedAgainOnTheNextStream) {
  Job& job = Copies(3);
  job[2].deaf = true;
  Step(job, {{7}, {7}, {8}});
  EXPECT_TRUE(job[0].waiting());
  job[2].deaf = false;
  job[2].BreakStream();
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kReplica, {2}}));
}

TEST_F(ReplicaCheckTest, ShardSumsOfTheWrongLengthFailTheStepInThatRanksName) {
  Job& job = Copies(2);
  job[1].deaf = true;
  Step(job, {{7}, {8}});
  v1::WorkerMessage sums;
  *sums.mutable_shard_sums()->mutable_round() = job[1].last_call.contribution().round();
  job[1].Inject(sums);
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kArgument, {1}, {"malformed"}}));
}

}  // namespace
}  // namespace gradcoord::test
