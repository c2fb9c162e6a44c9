#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// The model's kernels, which processor.h describes. Each is queued on the current device's default
// stream. Pointers are to that device's memory, matrices are row-major, and none is empty.
namespace gradcoord::trainer::cuda {

// For a kernel with a thread for each of the `size` elements of `out`.
struct Work {
  float* out = nullptr;
  int size = 0;
  const float* in = nullptr;
  int columns = 0;  // Of the table.
  const int* indices = nullptr;
  int count = 0;  // Of the indices.
};
cudaError_t GatherRows(const Work& work);
cudaError_t ScatterAddRows(const Work& work);
cudaError_t Tanh(const Work& work);
cudaError_t TanhBackward(const Work& work);

// Sets each row's loss term, and replaces its logits with that term's gradient.
struct Scoring {
  float* logits = nullptr;
  int rows = 0;
  int classes = 0;
  const int64_t* labels = nullptr;
  double smoothing = 0;
  double* terms = nullptr;
};
cudaError_t ScoreRows(const Scoring& scoring);

}  // namespace gradcoord::trainer::cuda
