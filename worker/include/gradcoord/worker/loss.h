#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "gradcoord/core/step.h"
#include "gradcoord/kernels/tensor_view.h"

namespace gradcoord {

// One rank's part of a step's loss: sums, never means.
struct LocalLoss {
  double loss_sum = 0;
  double weight = 0;
  int64_t count = 0;
};

// The exact sums of the valid values and normalizers, and the number of valid positions.
// ArgumentError if the arrays differ, or a valid normalizer is negative or not finite.
absl::StatusOr<LossTotals> ReduceTerms(const LossTerms& terms);

// Reads two one-element tensors of one device, float32 or float64, without rounding.
absl::StatusOr<LocalLoss> ReadLoss(const TensorView& loss_sum, const TensorView& weight);

// A loss completed over a data group.
//
// Backpropagate mean() or normalized() and then Clip, or backpropagate the sum and then FinishStep;
// never divide twice. A zero denominator gives zero.
struct CompletedLoss {
  double local_sum = 0;
  double local_weight = 0;
  double global_sum = 0;
  double global_weight = 0;
  int64_t global_count = 0;
  double global_mean = 0;  // The metric.

  // This rank's share of the global mean, and its derivative by local_sum.
  double mean() const { return normalized(global_weight); }
  double mean_derivative() const { return global_weight == 0 ? 0 : 1 / global_weight; }

  // The same for a weight that was agreed for a whole window.
  double normalized(double weight) const { return weight == 0 ? 0 : local_sum / weight; }
};

}  // namespace gradcoord
