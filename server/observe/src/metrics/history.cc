#include "gradcoord/observe/history.h"

#include <algorithm>
#include <cmath>

namespace gradcoord::observe {
namespace {

Spread SpreadOf(double value) {
  return std::isfinite(value) ? Spread{1, value, value, value} : Spread{};
}

void Extend(StepRange& range, const StepRange& next) {
  range.steps += next.steps;
  range.last_step = next.last_step;
  range.epoch = next.epoch;
  range.nonfinite |= next.nonfinite;
  range.loss.Merge(next.loss);
  range.norm.Merge(next.norm);
}

}  // namespace

void Spread::Merge(const Spread& other) {
  if (other.count == 0) return;
  low = count == 0 ? other.low : std::min(low, other.low);
  high = count == 0 ? other.high : std::max(high, other.high);
  count += other.count;
  // A sum could overflow.
  mean = std::lerp(mean, other.mean, static_cast<double>(other.count) / static_cast<double>(count));
}

void History::Add(int64_t step, uint64_t epoch, std::optional<double> loss, double norm) {
  const StepRange one{.steps = 1,
                      .first_step = step,
                      .last_step = step,
                      .epoch = epoch,
                      .nonfinite = !std::isfinite(norm) || !std::isfinite(loss.value_or(0)),
                      .loss = loss ? SpreadOf(*loss) : Spread{},
                      .norm = SpreadOf(norm)};
  if (!ranges_.empty() && ranges_.back().steps < stride_) {
    return Extend(ranges_.back(), one);
  }
  if (ranges_.size() == kRanges) {
    for (size_t i = 0; i < kRanges / 2; ++i) {
      ranges_[i] = ranges_[2 * i];
      Extend(ranges_[i], ranges_[2 * i + 1]);
    }
    ranges_.resize(kRanges / 2);
    stride_ *= 2;
  }
  ranges_.push_back(one);
}

}  // namespace gradcoord::observe
