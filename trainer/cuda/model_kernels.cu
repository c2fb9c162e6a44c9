// Each sum here is made by one thread or one warp, in a fixed order, so every run has the same
// bits.

#include <cmath>

#include "model_kernels.h"

namespace gradcoord::trainer::cuda {
namespace {

constexpr int kLanes = 32;
constexpr unsigned kWholeWarp = 0xffffffff;
constexpr int kThreads = 128;  // In a block.

__device__ int ThreadNumber() { return static_cast<int>(blockIdx.x * kThreads + threadIdx.x); }

template <typename Argument>
cudaError_t Launch(void (*kernel)(Argument), int threads, Argument argument) {
  void* arguments[] = {&argument};
  const auto blocks = static_cast<unsigned>((threads + kThreads - 1) / kThreads);
  // CUDA 12.0's headers cannot deduce a kernel's type.
  return cudaLaunchKernel<void(Argument)>(kernel, dim3(blocks), dim3(kThreads), arguments, 0,
                                          nullptr);
}

__global__ void GatherKernel(Work work) {
  const int i = ThreadNumber();
  if (i >= work.size) return;
  work.out[i] = work.in[work.indices[i / work.columns] * work.columns + i % work.columns];
}

// Every element looks through all the indices, which a small table can afford. Atomic additions
// would come in another order each time.
__global__ void ScatterKernel(Work work) {
  const int i = ThreadNumber();
  if (i >= work.size) return;
  const int row = i / work.columns;
  const int column = i % work.columns;
  float sum = work.out[i];
  for (int piece = 0; piece < work.count; ++piece) {
    if (work.indices[piece] == row) sum += work.in[piece * work.columns + column];
  }
  work.out[i] = sum;
}

__global__ void TanhKernel(Work work) {
  const int i = ThreadNumber();
  if (i < work.size) work.out[i] = tanhf(work.out[i]);
}

__global__ void TanhBackwardKernel(Work work) {
  const int i = ThreadNumber();
  if (i < work.size) work.out[i] *= 1 - work.in[i] * work.in[i];
}

// Every lane gets the result of these two.
__device__ float WarpMaximum(float value) {
  for (int bit = kLanes / 2; bit > 0; bit /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, bit));
  }
  return value;
}

__device__ double WarpSum(double value) {
  for (int bit = kLanes / 2; bit > 0; bit /= 2) value += __shfl_xor_sync(kWholeWarp, value, bit);
  return value;
}

// A warp takes a row, and no lane touches another's classes.
__global__ void ScoreKernel(Scoring work) {
  const int row = ThreadNumber() / kLanes;
  const int lane = ThreadNumber() % kLanes;
  if (row >= work.rows) return;
  float* const logits = work.logits + row * work.classes;
  const int64_t label = work.labels[row];

  float top = -INFINITY;
  for (int c = lane; c < work.classes; c += kLanes) top = fmaxf(top, logits[c]);
  top = WarpMaximum(top);

  // The term is the sum over classes of share(c) * -log p[c], and the shares total 1.
  const double spread = work.smoothing / work.classes;
  const auto share = [&](int c) { return c == label ? 1 - work.smoothing + spread : spread; };
  double gaps = 0;
  double odds = 0;
  for (int c = lane; c < work.classes; c += kLanes) {
    gaps += share(c) * (double{top} - logits[c]);
    logits[c] = expf(logits[c] - top);
    odds += logits[c];
  }
  gaps = WarpSum(gaps);
  odds = WarpSum(odds);
  if (lane == 0) work.terms[row] = gaps + log(odds);
  for (int c = lane; c < work.classes; c += kLanes) {
    logits[c] = static_cast<float>(logits[c] / odds - share(c));
  }
}

}  // namespace

cudaError_t GatherRows(const Work& work) { return Launch(GatherKernel, work.size, work); }
cudaError_t ScatterAddRows(const Work& work) { return Launch(ScatterKernel, work.size, work); }
cudaError_t Tanh(const Work& work) { return Launch(TanhKernel, work.size, work); }
cudaError_t TanhBackward(const Work& work) { return Launch(TanhBackwardKernel, work.size, work); }

cudaError_t ScoreRows(const Scoring& scoring) {
  return Launch(ScoreKernel, scoring.rows * kLanes, scoring);
}

}  // namespace gradcoord::trainer::cuda
