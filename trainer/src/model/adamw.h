#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace gradcoord::trainer {

struct AdamWSettings {
  double beta1 = 0.9;
  double beta2 = 0.99;
  // Far above the gradients' rounding error, which depends on the world size. With the usual 1e-8,
  // a gradient that is only that error would become a whole step.
  double epsilon = 5e-4;
  double weight_decay = 0.01;
};

// All that the optimizer remembers.
struct AdamWState {
  int64_t updates = 0;
  std::vector<float> mean;
  std::vector<float> mean_square;

  bool operator==(const AdamWState&) const = default;
};

// Adam with decoupled weight decay. Elements are independent, so it serves any shard. The Trainer
// owns it, and only the main thread uses it.
class AdamW {
 public:
  explicit AdamW(size_t size, AdamWSettings settings = {})
      : AdamW({0, std::vector<float>(size), std::vector<float>(size)}, settings) {}
  explicit AdamW(AdamWState state, AdamWSettings settings = {})
      : settings_(settings), state_(std::move(state)) {}

  const AdamWState& state() const { return state_; }

  void Update(std::span<const float> gradient, double learning_rate, std::span<float> values);

 private:
  AdamWSettings settings_;
  AdamWState state_;
};

// The learning rate at `step`, from 1: a linear rise to `peak`, then a fall as 1 / sqrt(step). It
// ignores the length of the run, so a short run is the start of a longer one.
double ScheduledRate(double peak, int64_t step);

}  // namespace gradcoord::trainer
