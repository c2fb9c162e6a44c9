#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

// The optimizer, and the state that it advances. These are plain values.
namespace gradcoord::trainer {

// All that lasts from one step to the next: of the whole model, or of one rank's slice.
struct TrainingState {
  int64_t step = 0;     // The last that was taken.
  int64_t updates = 0;  // Fewer than the steps if some were skipped.
  // Of one size: the parameters, and AdamW's mean and mean square of their gradients.
  std::array<std::vector<float>, 3> arrays;

  const std::vector<float>& values() const { return arrays[0]; }

  bool operator==(const TrainingState&) const = default;
};

// Adam with decoupled weight decay. Elements are independent, so it serves any slice.
void AdamWUpdate(TrainingState& state, std::span<const float> gradient, double learning_rate);

// The learning rate at `step`, from 1: a linear rise to `peak`, then a fall as 1 / sqrt(step). It
// ignores the length of the run, so a short run is the start of a longer one.
double ScheduledRate(double peak, int64_t step);

}  // namespace gradcoord::trainer
