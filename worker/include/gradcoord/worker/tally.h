#pragma once

#include <cstdint>

#include "gradcoord/core/exact_sum.h"

namespace gradcoord {

struct AccumulatorStats {
  int64_t updates = 0;  // Windows finished.
  int64_t microbatches = 0;
  int64_t clips = 0;
  double mean_norm = 0;  // Of the finite norms.
  double max_norm = 0;
};

namespace worker {

// The statistics of the windows so far, kept exactly. An Accumulator or a PyTorch Stepper owns one,
// and calls it from one thread at a time. Not part of the public interface.
struct Tally {
  int64_t updates = 0;
  int64_t microbatches = 0;
  int64_t clips = 0;
  int64_t finite_norms = 0;
  ExactSum norm_sum;
  double max_norm = 0;

  void AddUpdate(double norm, bool clipped);
  AccumulatorStats Stats() const;

  // For a file that has only the mean, which is finite. Set `finite_norms` first.
  void SetMeanNorm(double mean);

  // Whether updates could have led to these numbers.
  bool IsPossible() const;
};

}  // namespace worker
}  // namespace gradcoord
