#include "gradcoord/core/spikes.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "gradcoord/core/step.h"

namespace gradcoord {
namespace {

// A letter for each step: "s" if it is skipped.
std::string Verdicts(const SkipSpikes& rule, SpikeHistory& history,
                     const std::vector<double>& norms) {
  std::string verdicts;
  for (const double norm : norms) verdicts += JudgeSpike(rule, norm, history) ? 's' : '.';
  EXPECT_EQ(CheckHistory(history), std::nullopt);
  return verdicts;
}

SpikeHistory HistoryOf(const std::vector<double>& norms) {
  return {std::ssize(norms), norms, std::vector<bool>(norms.size())};
}

TEST(Spikes, TheBoundIsTheMeanAndSoManySampleDeviations) {
  // The mean is 4 and the deviation 2.
  for (const auto& [norm, verdict] : {std::pair(10.0, "."), {10.001, "s"}, {1e-9, "."}}) {
    SpikeHistory history = HistoryOf({1e6, 2, 2, 4, 6, 6});
    EXPECT_EQ(Verdicts({.window = 5, .sigmas = 3}, history, {norm}), verdict);
    EXPECT_EQ(history.norms, (std::vector<double>{2, 4, 6, 6, norm}));
  }
}

TEST(Spikes, NothingIsSkippedDuringTheWarmUp) {
  for (const auto& [window, needed] : {std::pair(128, 16), {8, 4}}) {
    SpikeHistory early = HistoryOf(std::vector<double>(needed - 1, 1));
    SpikeHistory ready = HistoryOf(std::vector<double>(needed, 1));
    EXPECT_EQ(Verdicts({window}, early, {1e9}) + Verdicts({window}, ready, {1e9}), ".s");
  }
}

TEST(Spikes, NormsThatNeverVariedLeaveSomeRoom) {
  for (const double unit : {1.0, 1e300, 1e-300}) {
    SpikeHistory history = HistoryOf(std::vector<double>(128, unit));
    EXPECT_EQ(Verdicts({}, history, {1.07 * unit, 1.05 * unit, INFINITY}), "s.s");
  }
}

TEST(Spikes, OneSpikeDoesNotHideTheNext) {
  SpikeHistory history = HistoryOf(std::vector<double>(20, 1));
  EXPECT_EQ(Verdicts({}, history, {1e6, 1e6, 1, 10}), "ss.s");
}

TEST(Spikes, ANewLevelIsSoonAccepted) {
  SpikeHistory lasting = HistoryOf(std::vector<double>(128, 1));
  SpikeHistory alternating = lasting;
  EXPECT_EQ(Verdicts({}, lasting, std::vector<double>(300, 50)),
            "ssssssss" + std::string(292, '.'));
  std::vector<double> norms(300, 1);
  for (size_t i = 0; i < norms.size(); i += 2) norms[i] = 50;
  EXPECT_EQ(Verdicts({}, alternating, norms), "s.s.s.s.s.s.s.s." + std::string(284, '.'));
  SpikeHistory brief = HistoryOf({1, 1, 1, 1});
  EXPECT_EQ(Verdicts({.window = 4}, brief, {50, 50, 50, 50}), "ss..");
}

TEST(Spikes, NoiseThatFallsSlowlyIsNeverSkipped) {
  std::mt19937 random(1);
  std::vector<double> norms;
  for (int i = 1; i <= 5000; ++i) {
    norms.push_back(std::normal_distribution<double>(1, 0.1)(random) / std::sqrt(i));
  }
  SpikeHistory history;
  EXPECT_EQ(Verdicts({}, history, norms), std::string(5000, '.'));
}

TEST(Spikes, AStepThatIsNotFiniteOrHasNoNormIsNotRemembered) {
  const SpikeHistory before = HistoryOf({1, 1, 1, 1});
  for (StepResult result : {StepResult{.norm = INFINITY, .finite = false}, StepResult{}}) {
    SpikeHistory history = before;
    ResolveSpike({.window = 4}, history, result);
    EXPECT_FALSE(result.skipped);
    EXPECT_EQ(history, before);
  }
}

}  // namespace
}  // namespace gradcoord
