#include "window.h"

#include <algorithm>
#include <cmath>

namespace gradcoord::worker {

void Tally::AddUpdate(const StepResult& result) {
  ++updates;
  if (result.clipped) ++clips;
  if (!std::isfinite(result.norm)) return;
  ++finite_norms;
  norm_sum.Add(result.norm);
  max_norm = Maximum(max_norm, result.norm);
}

AccumulatorStats Tally::Stats() const {
  const WideFloat count = WideFloat::FromInteger(std::max<int64_t>(finite_norms, 1), 0);
  return {updates, microbatches, clips, (norm_sum.Magnitude() / count).ToDouble(), max_norm};
}

void Window::Clear() {
  present.assign(sums.size(), false);
  loss.Clear();
}

}  // namespace gradcoord::worker
