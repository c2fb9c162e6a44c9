// What a Reporter asks for, and what its heartbeats and steps then say.

#include <gtest/gtest.h>

#include <algorithm>

#include "gradcoord/core/limits.h"
#include "server/cluster.h"

namespace gradcoord::test {
namespace {

class ReporterTest : public testing::Test {
 protected:
  Worker& Start() {
    cluster_.watched = true;
    return cluster_.StartWithLayout(1)[0];
  }

  // Answers a look, and returns the next heartbeat's report.
  v1::Progress See(Sighting sighting) {
    sighting.marks = reporter_.marks();
    reporter_.Saw(std::move(sighting));
    cluster_.Wait(seconds(1));
    return worker_.last_heartbeat.progress();
  }

  Cluster cluster_;
  Worker& worker_ = Start();
  Reporter& reporter_ = worker_.reporter;
};

TEST_F(ReporterTest, AsksToLookOnlyWhileTheThreadIsQuietAndOnceUntilItIsAnswered) {
  for (int i = 0; i < 20; ++i) {
    reporter_.Mark();
    cluster_.Wait(milliseconds(200));
  }
  EXPECT_TRUE(worker_.looks.empty());
  cluster_.Wait(seconds(5));
  EXPECT_EQ(worker_.looks, std::vector{false});
  See({});
  EXPECT_EQ(worker_.looks, (std::vector{false, false}));
}

TEST_F(ReporterTest, OneOddLookIsNoSignOfLifeButTwoAreAndSoIsACollective) {
  const uint64_t moves = See({.place = 1}).moves();
  for (const uint64_t place : {1, 2, 1, 3, 1}) EXPECT_EQ(See({.place = place}).moves(), moves);
  See({.place = 2});
  EXPECT_EQ(See({.place = 3}).moves(), moves + 1);
  const v1::Progress progress = See({.place = 3, .entered = {{"0", 4}, {"1", 2}}});
  EXPECT_EQ(progress.moves(), moves + 2);
  EXPECT_EQ(progress.collectives(), 6);
}

TEST_F(ReporterTest, LookOverrulesTheThreadOnWaitsUnlessTheThreadHasMovedSince) {
  const OpenCollective collective{"0", {0}, 3, "all_gather"};
  reporter_.SetPhase(Phase::kForward);
  EXPECT_EQ(See({.collective = collective}).wait().number(), 3);
  reporter_.EnterEngine("all_reduce");
  EXPECT_EQ(See({}).wait().call(), "all_reduce");
  EXPECT_FALSE(See({.sees_waits = true}).has_wait());
  const uint64_t marks = reporter_.marks();
  reporter_.LeaveEngine();
  reporter_.Saw({.marks = marks, .collective = collective});
  cluster_.Wait(milliseconds(100));
  EXPECT_FALSE(worker_.last_heartbeat.progress().has_wait());
}

TEST_F(ReporterTest, LookSetsThePhaseOnlyIfTheThreadsIsVagueOrTheLooksMayBeLong) {
  const auto seen = [&](Phase own, Phase found) {
    reporter_.SetPhase(own);
    reporter_.Saw({.marks = reporter_.marks(), .phase = found});
    cluster_.coordinator.WantStacks("run1", cluster_.now());
    cluster_.Wait(milliseconds(50));
    reporter_.SawStack("");  // Which brings a heartbeat at once.
    cluster_.Wait(milliseconds(50));
    return static_cast<Phase>(worker_.last_heartbeat.progress().phase());
  };
  EXPECT_EQ(seen(Phase::kOther, Phase::kData), Phase::kData);
  EXPECT_EQ(seen(Phase::kForward, Phase::kData), Phase::kForward);
  EXPECT_EQ(seen(Phase::kForward, Phase::kCompilation), Phase::kCompilation);
  EXPECT_EQ(seen(Phase::kEvaluation, Phase::kCompilation), Phase::kEvaluation);
}

TEST_F(ReporterTest, StackIsAskedForAgainIfNoLookAnswersAndIsCutAtAFrame) {
  cluster_.coordinator.WantStacks("run1", cluster_.now());
  cluster_.Wait(seconds(2));
  EXPECT_EQ(worker_.looks, (std::vector{false, true}));
  std::string stack;
  for (int i = 0; i < 1000; ++i) stack += "  a.py:1 in f\n";
  reporter_.SawStack(stack);
  cluster_.Wait(milliseconds(50));
  const std::string& sent = worker_.last_heartbeat.stack();
  EXPECT_TRUE(sent.starts_with("a.py:1 in f\na.py") && sent.ends_with("\na.py:1 in f"));
  EXPECT_LE(sent.size(), limits::kStackBytes);
}

TEST_F(ReporterTest, LargestReportFitsTheLimit) {
  Sighting sighting{.collective = {{std::string(999, 'g'), std::vector<int>(1024, 1 << 20), 1,
                                    std::string(999, 'c')}}};
  for (int i = 0; i < 500; ++i) sighting.entered[std::to_string(i) + std::string(999, 'g')] = ~0U;
  const v1::Progress progress = See(sighting);
  EXPECT_EQ(progress.wait().ranks_size(), 1024);
  EXPECT_LE(progress.ByteSizeLong(), limits::kProgressBytes);
  sighting.collective->ranks.push_back(0);
  EXPECT_EQ(See(sighting).wait().number(), 0);
}

TEST_F(ReporterTest, WorkIsBookedByPhaseWithoutWaits) {
  reporter_.SetPhase(Phase::kData);
  cluster_.Wait(milliseconds(100));
  reporter_.SetPhase(Phase::kBackward);
  cluster_.Wait(milliseconds(200));
  {
    const EngineCall outer(reporter_, "all_reduce");
    { const EngineCall inner(reporter_, "wait"); }
    cluster_.Wait(seconds(1));
  }
  cluster_.Wait(milliseconds(50));
  worker_.Finish();
  const v1::Step& step = worker_.last_call.contribution().step();
  EXPECT_TRUE(std::ranges::equal(step.work().phase_us(),
                                 std::vector<uint64_t>{0, 0, 100000, 0, 250000, 0, 0, 0, 0, 0}));
  reporter_.SetWork(std::nullopt);
  worker_.Finish();
  EXPECT_FALSE(worker_.last_call.contribution().step().has_work());
}

}  // namespace
}  // namespace gradcoord::test
