#include "gradcoord/worker/tally.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "gradcoord/core/float_sum.h"

namespace gradcoord::worker {

void Tally::AddUpdate(double norm, bool clipped) {
  ++updates;
  if (clipped) ++clips;
  if (!std::isfinite(norm)) return;
  ++finite_norms;
  norm_sum.Add(norm);
  max_norm = Maximum(max_norm, norm);
}

AccumulatorStats Tally::Stats() const {
  const WideFloat count = WideFloat::FromInteger(std::max<int64_t>(finite_norms, 1), 0);
  return {updates, microbatches, clips, (norm_sum.Magnitude() / count).ToDouble(), max_norm};
}

void Tally::SetMeanNorm(double mean) {
  constexpr int kDigits = std::numeric_limits<double>::digits;
  int exponent = 0;
  const auto digits = static_cast<int64_t>(std::ldexp(std::frexp(mean, &exponent), kDigits));
  norm_sum.Clear();
  norm_sum.AddScaled(Int128{digits} * finite_norms, exponent - kDigits);
}

bool Tally::IsPossible() const {
  const auto of_updates = [this](int64_t part) { return part >= 0 && part <= updates; };
  return microbatches >= 0 && of_updates(clips) && of_updates(finite_norms) &&
         !norm_sum.IsNegative() && std::isfinite(max_norm) && max_norm >= 0;
}

}  // namespace gradcoord::worker
