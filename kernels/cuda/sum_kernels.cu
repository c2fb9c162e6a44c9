// The read pass and the sum of loss terms.

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/launch.h"
#include "cuda/tiles.cuh"
#include "cuda/warp_sum.cuh"
#include "src/formats.h"

namespace gradcoord::kernels::cuda {
namespace {

// A warp takes a quarter of a tile, in rows of one vector for each lane.
template <typename F>
struct WarpTile {
  using Bits = typename F::Bits;
  static constexpr int kValues = WarpSum<F, true>::kValues;
  static constexpr int kPerVector = kVectorBytes / sizeof(Bits);
  static constexpr int kVectors = kValues / kPerVector;
  static constexpr int kWarpElements = kWarpThreads * kValues;
  static constexpr int kTileElements = kBlockThreads * kValues;
  using Vector = Pack<F, kPerVector>;

  __device__ __forceinline__ WarpTile(const Task& task, int64_t tile)
      : first(tile * kTileElements + static_cast<int>(threadIdx.x / kWarpThreads) * kWarpElements -
              task.lead) {}

  // The element that is this thread's value `i`.
  __device__ __forceinline__ int64_t Index(int i) const {
    const int lane = static_cast<int>(threadIdx.x % kWarpThreads);
    return first + lane * kPerVector +
           (i / kPerVector * kWarpThreads * kPerVector + i % kPerVector);
  }

  // Every load is issued before any is used. What lies outside the tensor reads as zero.
  __device__ __forceinline__ void Load(const Task& task,
                                       typename F::Real (&values)[kValues]) const {
    Vector vectors[kVectors];
    if (Vector::IsWhole(task.source, first, kWarpElements, task.size)) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) vectors[i].LoadWhole(task.source, Index(i * kPerVector));
    } else if (IsAligned<Bits>(task.source, 0, sizeof(Bits))) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        vectors[i].Load(task.source, Index(i * kPerVector), task.size);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        vectors[i].LoadOdd(task.source, Index(i * kPerVector), task.size);
      }
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values[i] = F::Decode(vectors[i / kPerVector].Get(i % kPerVector));
    }
  }

  int64_t first;
};

// As many as fit without spilling: they leave a thread 80 and 96 registers.
template <typename F>
constexpr int kReadBlocks = sizeof(typename F::Bits) == 2 ? 6 : 5;
constexpr int kTermsBlocks = 2;  // Terms are few.

template <typename F>
__global__ void __launch_bounds__(kBlockThreads, kReadBlocks<F>) ReadPass(Launch launch) {
  using Sum = WarpSum<F, true>;
  ForEachTask(launch, [](const Task& task, int64_t begin, int64_t end) {
    Sum sum;
    typename Sum::Key maximum = 0;
    for (int64_t tile = begin; tile < end; ++tile) {
      const WarpTile<F> part(task, tile);
      if (part.first >= task.size) break;
      typename F::Real values[Sum::kValues];
      part.Load(task, values);
      const typename Sum::Key largest = sum.Add(values);
      if (largest > maximum) maximum = largest;
    }
    auto* record = reinterpret_cast<Word*>(task.target);
    if (threadIdx.x % kWarpThreads == 0 && maximum != 0) {
      atomicMax(record + kMaximumWord, Word{Float64::Encode(Sum::Wide::Decode(maximum))});
    }
    sum.AddBlockTo(record);
  });
}

template <typename F>
__global__ void __launch_bounds__(kBlockThreads, kTermsBlocks) TermsPass(Launch launch) {
  using Sum = WarpSum<F, false>;
  ForEachTask(launch, [](const Task& task, int64_t begin, int64_t end) {
    Sum sum;
    int64_t count = 0;
    unsigned flags = 0;
    for (int64_t tile = begin; tile < end; ++tile) {
      const WarpTile<F> part(task, tile);
      if (part.first >= task.size) break;
      typename F::Real values[Sum::kValues];
      part.Load(task, values);
#pragma unroll
      for (int i = 0; i < Sum::kValues; ++i) {
        const int64_t index = part.Index(i);
        const bool valid = WarpTile<F>::Vector::Exists(index, task.size) &&
                           (task.valid == nullptr || task.valid[index] != 0);
        const typename F::Real value = valid ? values[i] : 0;
        const typename Sum::Key magnitude = Sum::Magnitude(value);
        count += valid ? 1 : 0;
        if (value < 0) flags |= kSawNegative;
        if (magnitude > F::kInfinity) flags |= kSawNan;
        if (magnitude == F::kInfinity) flags |= value < 0 ? kSawMinusInfinity : kSawPlusInfinity;
        values[i] = magnitude < F::kInfinity ? value : 0;
      }
      sum.Add(values);
    }
    auto* record = reinterpret_cast<Word*>(task.target);
    count = WarpTotal(count);
    flags = __reduce_or_sync(kAllLanes, flags);
    if (threadIdx.x % kWarpThreads == 0 && count != 0) {
      atomicAdd(record + kCountWord, static_cast<Word>(count));
      if (flags != 0) atomicOr(record + kFlagsWord, Word{flags});
    }
    sum.AddBlockTo(record);
  });
}

}  // namespace

Kernel ReadKernel(DType dtype) {
  return WithFormat(dtype, [](auto format) {
    using F = decltype(format);
    return Kernel{ReadPass<F>, WarpTile<F>::kTileElements, kReadBlocks<F>};
  });
}

Kernel TermsKernel(DType dtype) {
  if (dtype == DType::kFloat32) {
    return {TermsPass<Float32>, WarpTile<Float32>::kTileElements, kTermsBlocks};
  }
  return {TermsPass<Float64>, WarpTile<Float64>::kTileElements, kTermsBlocks};
}

}  // namespace gradcoord::kernels::cuda
