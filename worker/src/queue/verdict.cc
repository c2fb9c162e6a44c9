#include "queue/verdict.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace gradcoord::worker {

kernels::Verdict VerdictOf(const absl::StatusOr<StepResult>& outcome, bool fused) {
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  if (!outcome.ok() || !outcome->ok()) {
    return {.factor = {0, 0},
            .clears = true,
            .scalars = {.norm = outcome.ok() ? outcome->norm : kNan,
                        .loss = outcome.ok() ? outcome->loss : kNan,
                        .found_inf = 1,
                        .ok = false,
                        .no_update = 1}};
  }
  const Factor factor = outcome->factor;
  kernels::Verdict verdict{factor, factor.mantissa == 0, {outcome->norm, outcome->loss}};
  verdict.scalars.no_update = outcome->weight > 0 ? 0 : 1;
  if (!outcome->limits.empty()) {
    for (const GroupClip& limit : outcome->limits) verdict.factors.push_back(limit.factor);
    return verdict;
  }
  constexpr double kSmallest = std::numeric_limits<float>::min();
  const double value = std::ldexp(factor.mantissa, factor.exponent);
  if (fused && value >= kSmallest && value <= 1 / kSmallest) {
    verdict.factor = {};
    verdict.scalars.divisor = static_cast<float>(1 / value);
  }
  return verdict;
}

std::optional<std::string> CheckScalarsView(const TensorView& view) {
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  if (view.bytes() == sizeof(StepScalars) && address != 0 && address % alignof(StepScalars) == 0) {
    return std::nullopt;
  }
  return "the step's scalars need " + std::to_string(sizeof(StepScalars)) +
         " bytes that are aligned to " + std::to_string(alignof(StepScalars));
}

bool CanQueue(std::span<const Gradient> gradients, Place place) {
  return place.device.type == DeviceType::kCuda &&
         std::ranges::all_of(gradients, [&](const Gradient& gradient) {
           return gradient.row_length == 0 && kernels::IsAt(gradient.values, place) &&
                  (!gradient.out || kernels::IsAt(*gradient.out, place));
         });
}

}  // namespace gradcoord::worker
