#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "gradcoord/core/step.h"

namespace gradcoord {

// What a window's summed gradients are divided by.
enum class Normalize {
  kWeight,  // The total weight, over all ranks.
  kSteps,   // The number of microbatches added, which must be equal on all ranks.
  kNone,
};

struct AccumulatorStats {
  int64_t updates = 0;  // Windows finished.
  int64_t microbatches = 0;
  int64_t clips = 0;
  double mean_norm = 0;  // Of the finite norms.
  double max_norm = 0;
};

namespace worker {

// The numbers of one rank's open window and the statistics of all so far, kept exactly. An
// Accumulator or a PyTorch Stepper owns one, and calls it from one thread at a time. Not part of
// the public interface.
struct WindowTotals {
  LossTotals loss;  // Of the open window.

  int64_t updates = 0;
  int64_t microbatches = 0;
  int64_t clips = 0;
  int64_t finite_norms = 0;
  ExactSum norm_sum;
  double max_norm = 0;

  // Why a microbatch with this loss cannot be added, or nothing.
  std::optional<std::string> CheckRoom(const LossTotals& more) const;
  void AddMicrobatches(int64_t more);

  // The open window's StepSettings::divisor.
  std::optional<int64_t> Divisor(Normalize normalize) const;

  void AddUpdate(double norm, bool clipped);
  AccumulatorStats Stats() const;
};

}  // namespace worker
}  // namespace gradcoord
