#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// The rule that skips a step whose gradient is far larger than those before it. All is plain data.
namespace gradcoord {

// A step is a spike if its norm is more than `sigmas` standard deviations above the mean of the
// last `window` steps' norms. The deviation counts as at least a hundredth of that mean.
//
// A step that is not finite, or whose norm is 0, is neither judged nor remembered. Nothing is
// skipped until there are 16 norms, or half the window if that is less. A skipped norm stays out of
// the mean and the deviation, so that one spike does not hide the next.
struct SkipSpikes {
  int window = 128;  // From 4 to 1,024.
  double sigmas = 6;
  // If so many of the window's steps were skipped, or half the window, a further spike shows a new
  // level. It is applied, and the skipped norms join the others.
  int patience = 8;

  bool operator==(const SkipSpikes&) const = default;
};

// The steps against which the next is judged.
struct SpikeHistory {
  int64_t steps = 0;          // Ever judged. If ranks differ, all take the history with the most.
  std::vector<double> norms;  // Of the last ones, oldest first,
  std::vector<bool> skipped;  // and whether each was skipped.

  bool operator==(const SpikeHistory&) const = default;
};

// These say what is wrong, or nothing.
std::optional<std::string> CheckSkip(const SkipSpikes& rule);
std::optional<std::string> CheckHistory(const SpikeHistory& history);

// Adds a positive norm to the history, and returns whether to skip its step. The rule and the
// history have passed their checks.
bool JudgeSpike(const SkipSpikes& rule, double norm, SpikeHistory& history);

}  // namespace gradcoord
