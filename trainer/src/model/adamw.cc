#include "model/adamw.h"

#include <algorithm>
#include <cmath>

#include "gradcoord/core/check.h"

namespace gradcoord::trainer {

void AdamWUpdate(TrainingState& state, std::span<const float> gradient, double learning_rate,
                 const AdamWSettings& settings) {
  auto& [values, mean, mean_square] = state.arrays;
  GRADCOORD_CHECK(gradient.size() == values.size());
  const auto [beta1, beta2, epsilon, weight_decay] = settings;
  const int64_t updates = ++state.updates;
  const double mean_scale = 1 / (1 - std::pow(beta1, updates));
  const double square_scale = 1 / (1 - std::pow(beta2, updates));
  for (size_t i = 0; i < values.size(); ++i) {
    const double slope = gradient[i];
    mean[i] = beta1 * mean[i] + (1 - beta1) * slope;
    mean_square[i] = beta2 * mean_square[i] + (1 - beta2) * slope * slope;
    const double direction =
        mean[i] * mean_scale / (std::sqrt(mean_square[i] * square_scale) + epsilon);
    values[i] -= learning_rate * (direction + weight_decay * values[i]);
  }
}

double ScheduledRate(double peak, int64_t step) {
  constexpr double kWarmupSteps = 10;
  const double progress = static_cast<double>(step) / kWarmupSteps;
  return peak * std::min(progress, 1 / std::sqrt(progress));
}

}  // namespace gradcoord::trainer
