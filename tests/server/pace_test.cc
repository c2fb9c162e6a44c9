// Stragglers, from the working times that ranks give with their steps.

#include <gtest/gtest.h>

#include <random>

#include "server/cluster.h"

namespace gradcoord::test {
namespace {

// Each rank has a role, and its times vary by up to 5% either way.
class TimedJob {
 public:
  explicit TimedJob(const std::vector<uint32_t>& roles, unsigned seed = 1)
      : job_(cluster_.StartWithLayout(static_cast<int>(roles.size()))), random_(seed) {
    for (Worker& worker : job_) {
      worker.reporter.SetPhase(Phase::kForward);
      worker.reporter.SetRole(roles[worker.rank]);
    }
  }

  // Returns the rank that is named after the steps, or -1. Each takes its `milliseconds`.
  int Run(int steps, const std::vector<double>& milliseconds) {
    for (int step = 0; step < steps; ++step) {
      for (Worker& worker : job_) {
        const double noise = 0.95 + static_cast<double>(random_() % 1001) / 1e4;
        Reporter::PhaseTimes times{};
        times[static_cast<int>(Phase::kForward)] =
            Time(static_cast<int64_t>(1000 * milliseconds[worker.rank] * noise));
        worker.reporter.SetWork(times);
        worker.Finish();
      }
    }
    EXPECT_TRUE(AllOk(job_));
    return status().has_straggler() ? status().straggler().rank() : -1;
  }

  v1::JobStatus status() const { return cluster_.Status(); }

 private:
  Cluster cluster_;
  Job& job_;
  std::mt19937 random_;
};

TEST(Pace, RankThatIsAFifthSlowerIsNamedWithin50StepsWithWhatItCost) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    const int size = 2 + static_cast<int>(seed % 4);
    const int slow = static_cast<int>(seed / 2) % size;
    TimedJob job(std::vector<uint32_t>(size), seed);
    std::vector<double> times(size, 100);
    times[slow] = 120;
    ASSERT_EQ(job.Run(50, times), slow) << seed;
    const v1::JobStatus status = job.status();
    EXPECT_EQ(status.straggler().host(), "node" + std::to_string(slow));
    EXPECT_EQ(status.straggler().phase(), v1::PHASE_FORWARD);
    EXPECT_NEAR(status.straggler().lost_us(), 50 * 20e3, 200e3);
    EXPECT_EQ(status.groups(0).usually_last_rank(), slow);
  }
}

TEST(Pace, NoiseABadSpellAndATinyExcessNameNobody) {
  TimedJob job({0, 0, 0});
  job.Run(100, {100, 100, 100});
  job.Run(5, {100, 5000, 100});
  for (int turn = 0; turn < 50; ++turn) {
    job.Run(1, {100, 100, 150});
    job.Run(1, {100, 100, 100});
  }
  job.Run(100, {1.5, 1, 1});
  EXPECT_FALSE(job.status().history().has_straggler());
  EXPECT_FALSE(job.status().groups(0).has_usually_last_rank());
}

TEST(Pace, RankThatRecoversIsNamedOnlyInTheHistory) {
  TimedJob job({0, 0, 0, 0});
  EXPECT_EQ(job.Run(50, {100, 130, 200, 100}), 2);
  EXPECT_EQ(job.status().straggler().others(), 1);
  EXPECT_EQ(job.Run(50, {100, 100, 100, 100}), -1);
  EXPECT_TRUE(job.status().history().has_straggler());
}

TEST(Pace, PipelineStagesAreComparedWithTheirOwnCopies) {
  TimedJob job({1, 1, 2, 2});
  EXPECT_EQ(job.Run(60, {100, 100, 160, 160}), -1);
  EXPECT_EQ(job.Run(50, {100, 120, 160, 160}), 1);
}

TEST(Pace, StageWithNoCopyIsSlowOnlyIfItAloneHasSlowedDown) {
  TimedJob job({1, 2, 3});
  EXPECT_EQ(job.Run(60, {100, 150, 80}), -1);
  EXPECT_EQ(job.Run(60, {200, 300, 160}), -1);
  EXPECT_EQ(job.Run(60, {50, 150, 40}), -1);
  EXPECT_EQ(job.Run(50, {100, 150, 96}), 2);
  EXPECT_EQ(TimedJob({1, 2, 3}).Run(50, {100, 500, 100}), 1);
}

}  // namespace
}  // namespace gradcoord::test
