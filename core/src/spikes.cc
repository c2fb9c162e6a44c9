#include "gradcoord/core/spikes.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord {
namespace {

constexpr int kShortestSpikeWindow = 4;
constexpr int kWarmUpSteps = 16;
constexpr long double kLeastDeviation = 0.01;  // As a share of the mean.

// In long double, which holds the square of any norm.
bool IsSpike(const SkipSpikes& rule, double norm, const SpikeHistory& history) {
  std::vector<long double> usual;
  for (size_t i = 0; i < history.norms.size(); ++i) {
    if (!history.skipped[i]) usual.push_back(history.norms[i]);
  }
  if (std::ssize(usual) < std::min(rule.window / 2, kWarmUpSteps)) return false;
  long double mean = 0;
  long double variance = 0;
  for (const long double each : usual) mean += each / usual.size();
  for (const long double each : usual) {
    variance += (each - mean) * (each - mean) / (usual.size() - 1);
  }
  return norm > mean + rule.sigmas * std::max(std::sqrt(variance), kLeastDeviation * mean);
}

void KeepLastSteps(int window, SpikeHistory& history) {
  const auto excess = std::max<ptrdiff_t>(std::ssize(history.norms) - window, 0);
  history.norms.erase(history.norms.begin(), history.norms.begin() + excess);
  history.skipped.erase(history.skipped.begin(), history.skipped.begin() + excess);
}

}  // namespace

std::optional<std::string> CheckSkip(const SkipSpikes& rule) {
  using std::to_string;
  if (rule.window < kShortestSpikeWindow || rule.window > limits::kSpikeWindow) {
    return "the window of SkipSpikes is " + to_string(rule.window) + "; it must be from " +
           to_string(kShortestSpikeWindow) + " to " + to_string(limits::kSpikeWindow);
  }
  if (!std::isfinite(rule.sigmas) || rule.sigmas <= 0) {
    return "sigmas is " + FormatNumber(rule.sigmas) + "; it must be finite and positive";
  }
  if (rule.patience < 1) return "patience is " + to_string(rule.patience) + "; it must be positive";
  return std::nullopt;
}

std::optional<std::string> CheckHistory(const SpikeHistory& history) {
  const auto count = std::ssize(history.norms);
  if (count > limits::kSpikeWindow || count != std::ssize(history.skipped) ||
      count > history.steps) {
    return "the history of spikes has " + FormatCount(count, "norm") + " and " +
           FormatCount(std::ssize(history.skipped), "flag") + " for " +
           FormatCount(history.steps, "step") + "; it must have one of each for at most " +
           std::to_string(limits::kSpikeWindow) + " of its steps";
  }
  for (const double norm : history.norms) {
    if (std::isfinite(norm) && !std::signbit(norm)) continue;
    return "the history of spikes has the norm " + FormatNumber(norm) +
           "; each must be finite and not negative";
  }
  return std::nullopt;
}

bool JudgeSpike(const SkipSpikes& rule, double norm, SpikeHistory& history) {
  // Finite gradients can have a norm beyond float64.
  norm = std::min(norm, std::numeric_limits<double>::max());
  KeepLastSteps(rule.window, history);  // It may be of a longer window.
  bool skips = IsSpike(rule, norm, history);
  const auto skipped = std::count(history.skipped.begin(), history.skipped.end(), true);
  if (skips && skipped >= std::min(rule.patience, rule.window / 2)) {
    history.skipped.assign(history.skipped.size(), false);
    skips = false;
  }
  history.norms.push_back(norm);
  history.skipped.push_back(skips);
  KeepLastSteps(rule.window, history);
  if (history.steps < std::numeric_limits<int64_t>::max()) ++history.steps;
  return skips;
}

}  // namespace gradcoord
