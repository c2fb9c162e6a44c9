#include "model/adamw.h"

#include <algorithm>
#include <cmath>

#include "gradcoord/core/check.h"

namespace gradcoord::trainer {

void AdamWUpdate(TrainingState& state, std::span<const float> gradient, double learning_rate) {
  constexpr double kBeta1 = 0.9;
  constexpr double kBeta2 = 0.99;
  // Far above the gradients' rounding error, which depends on the world size. With the usual 1e-8,
  // a gradient that is only that error would become a whole step.
  constexpr double kEpsilon = 5e-4;
  constexpr double kWeightDecay = 0.01;
  auto& [values, mean, mean_square] = state.arrays;
  GRADCOORD_CHECK(gradient.size() == values.size());
  const int64_t updates = ++state.updates;
  const double mean_scale = 1 / (1 - std::pow(kBeta1, updates));
  const double square_scale = 1 / (1 - std::pow(kBeta2, updates));
  for (size_t i = 0; i < values.size(); ++i) {
    const double slope = gradient[i];
    mean[i] = kBeta1 * mean[i] + (1 - kBeta1) * slope;
    mean_square[i] = kBeta2 * mean_square[i] + (1 - kBeta2) * slope * slope;
    const double direction =
        mean[i] * mean_scale / (std::sqrt(mean_square[i] * square_scale) + kEpsilon);
    values[i] -= learning_rate * (direction + kWeightDecay * values[i]);
  }
}

double ScheduledRate(double peak, int64_t step) {
  constexpr double kWarmupSteps = 10;
  const double progress = static_cast<double>(step) / kWarmupSteps;
  return peak * std::min(progress, 1 / std::sqrt(progress));
}

}  // namespace gradcoord::trainer
