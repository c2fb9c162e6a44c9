#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// The model's kernels, which processor.h describes. Each is queued on the current device's default
// stream. Pointers are to that device's memory, matrices are row-major, and none is empty.
namespace gradcoord::trainer::cuda {

cudaError_t GatherRows(const float* table, int columns, const int* indices, int count, float* out);
cudaError_t ScatterAddRows(const float* pieces, const int* indices, int count, float* table,
                           int rows, int columns);

cudaError_t RepeatRow(const float* row, float* out, int rows, int columns);
cudaError_t AddRows(const float* matrix, int rows, int columns, float* total);

cudaError_t Tanh(float* values, int size);
cudaError_t TanhBackward(const float* outputs, float* gradient, int size);

// Sets each row's loss term, and replaces its logits with that term's gradient. A row with a
// negative label is not valid, and its gradient is zero.
struct Scoring {
  float* logits = nullptr;
  int rows = 0;
  int classes = 0;
  const int64_t* labels = nullptr;
  double smoothing = 0;
  double* terms = nullptr;
  uint8_t* valid = nullptr;
};
cudaError_t ScoreRows(const Scoring& scoring);

}  // namespace gradcoord::trainer::cuda
