#include "gradcoord/worker/window_totals.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace gradcoord::worker {

std::optional<std::string> WindowTotals::CheckRoom(const LossTotals& more) const {
  constexpr int64_t kMaxCount = std::numeric_limits<int64_t>::max();
  if (auto problem = CheckLoss(more)) return problem;
  if (loss.count + more.count > kMaxCount) return "the window's count would pass 2^63 - 1";
  if (microbatches == kMaxCount) return "the microbatches would pass 2^63 - 1";
  return std::nullopt;
}

void WindowTotals::AddMicrobatches(int64_t more) {
  loss.microbatches += more;
  microbatches += more;
}

std::optional<int64_t> WindowTotals::Divisor(Normalize normalize) const {
  if (normalize == Normalize::kWeight) return std::nullopt;
  if (normalize == Normalize::kNone) return 1;
  return std::max<int64_t>(static_cast<int64_t>(loss.microbatches), 1);
}

void WindowTotals::AddUpdate(double norm, bool clipped) {
  ++updates;
  if (clipped) ++clips;
  if (!std::isfinite(norm)) return;
  ++finite_norms;
  norm_sum.Add(norm);
  max_norm = Maximum(max_norm, norm);
}

AccumulatorStats WindowTotals::Stats() const {
  const WideFloat count = WideFloat::FromInteger(std::max<int64_t>(finite_norms, 1), 0);
  return {updates, microbatches, clips, (norm_sum.Magnitude() / count).ToDouble(), max_norm};
}

}  // namespace gradcoord::worker
