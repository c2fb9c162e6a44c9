#include "metrics/history.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace gradcoord::observe {
namespace {

Spread SpreadOf(double value) {
  return std::isfinite(value) ? Spread{1, value, value, value} : Spread{};
}

void Extend(Stretch& stretch, const Stretch& next) {
  stretch.steps += next.steps;
  stretch.last_step = next.last_step;
  stretch.epoch = next.epoch;
  stretch.nonfinite |= next.nonfinite;
  stretch.loss.Merge(next.loss);
  stretch.norm.Merge(next.norm);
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

void History::Add(int64_t step, uint64_t epoch, const double* loss, double norm) {
  const Stretch one{.steps = 1,
                    .first_step = step,
                    .last_step = step,
                    .epoch = epoch,
                    .nonfinite = !std::isfinite(norm) || (loss != nullptr && !std::isfinite(*loss)),
                    .loss = loss != nullptr ? SpreadOf(*loss) : Spread{},
                    .norm = SpreadOf(norm)};
  if (!stretches_.empty() && stretches_.back().steps < stride_) {
    return Extend(stretches_.back(), one);
  }
  if (stretches_.size() == kStretches) {
    for (size_t i = 0; i < kStretches / 2; ++i) {
      stretches_[i] = stretches_[2 * i];
      Extend(stretches_[i], stretches_[2 * i + 1]);
    }
    stretches_.resize(kStretches / 2);
    stride_ *= 2;
  }
  stretches_.push_back(one);
}

}  // namespace gradcoord::observe
