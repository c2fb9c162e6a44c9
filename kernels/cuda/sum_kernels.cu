// The read pass, the sum of loss terms and the projection.

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/checksum.cuh"
#include "cuda/launch.h"
#include "cuda/tiles.cuh"
#include "cuda/warp_sum.cuh"
#include "src/formats.h"
#include "src/positions.h"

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

  // The position of this thread's vector `i` in the whole tensor, in elements.
  __device__ __forceinline__ uint64_t Position(const Task& task, int i) const {
    return task.position + Index(i * kPerVector);
  }

  // Every load is issued before any is used. What lies outside the tensor reads as zero.
  __device__ __forceinline__ void Load(const Task& task, Vector (&vectors)[kVectors]) const {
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
  }

  static __device__ __forceinline__ void Decode(const Vector (&vectors)[kVectors],
                                                typename F::Real (&values)[kValues]) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values[i] = F::Decode(vectors[i / kPerVector].Get(i % kPerVector));
    }
  }

  int64_t first;
};

// As many as fit without spilling: 80 and 96 registers a thread, or 96 and 128 with a checksum.
template <typename F, bool kChecksum>
constexpr int kReadBlocks = (sizeof(typename F::Bits) == 2 ? 6 : 5) - (kChecksum ? 1 : 0);
constexpr int kProjectBlocks = 5;
constexpr int kQueuedProjectBlocks = 4;
constexpr int kTermsBlocks = 2;  // Terms are few.

template <typename F, bool kChecksum>
__global__ void __launch_bounds__(kBlockThreads, (kReadBlocks<F, kChecksum>))
    ReadPass(Launch launch) {
  using Sum = WarpSum<F, true>;
  using Tile = WarpTile<F>;
  ForEachTask(launch, [](const Task& task, int64_t begin, int64_t end) {
    Sum sum;
    typename Sum::Key maximum = 0;
    constexpr size_t kBytes = sizeof(typename F::Bits);
    [[maybe_unused]] ThreadChecksum<F> checksum(Tile(task, 0).Position(task, 0) * kBytes);
    for (int64_t tile = begin; tile < end; ++tile) {
      const Tile part(task, tile);
      if (part.first >= task.size) break;
      typename Tile::Vector vectors[Tile::kVectors];
      part.Load(task, vectors);
      if constexpr (kChecksum) {
#pragma unroll
        for (int i = 0; i < Tile::kVectors; ++i)
          checksum.Add(vectors[i], part.Position(task, i) * kBytes);
      }
      typename F::Real values[Sum::kValues];
      Tile::Decode(vectors, values);
      const typename Sum::Key largest = sum.Add(values);
      if (largest > maximum) maximum = largest;
    }
    auto* record = reinterpret_cast<Word*>(task.target);
    if (threadIdx.x % kWarpThreads == 0 && maximum != 0) {
      atomicMax(record + kMaximumWord, Word{Float64::Encode(Sum::Wide::Decode(maximum))});
    }
    if constexpr (kChecksum) checksum.AddWarpTo(record + kChecksumWord);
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
      typename WarpTile<F>::Vector vectors[WarpTile<F>::kVectors];
      part.Load(task, vectors);
      typename F::Real values[Sum::kValues];
      WarpTile<F>::Decode(vectors, values);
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

// Adds the projection of every `stride`th tile from `begin` to `end` to the task's target. All
// threads of the block call it.
template <typename F>
__device__ __forceinline__ void ProjectTiles(const Task& task, int64_t begin, int64_t end,
                                             int64_t stride, double weight) {
  using Tile = WarpTile<F>;
  using sketch::kBuckets;
  // A column for each thread, laid out as a sketch::Projection.
  static_assert(sizeof(sketch::Projection) == (kBuckets + 1) * sizeof(double));
  __shared__ double sums[kBuckets + 1][kBlockThreads];
#pragma unroll
  for (int bucket = 0; bucket < kBuckets; ++bucket) sums[bucket][threadIdx.x] = 0;
  double squares = 0;
  for (int64_t tile = begin; tile < end; tile += stride) {
    const Tile part(task, tile);
    if (part.first >= task.size) break;
    typename Tile::Vector vectors[Tile::kVectors];
    part.Load(task, vectors);
#pragma unroll
    for (int i = 0; i < Tile::kVectors; ++i) {
      const uint64_t first = part.Position(task, i);
      // A vector may cross into the next group.
      const uint64_t early = Signs(first);
      const uint64_t late = Signs(first + Tile::kPerVector);
#pragma unroll
      for (int j = 0; j < Tile::kPerVector; ++j) {
        const unsigned offset = static_cast<unsigned>(first % kSignGroup) + j;
        const uint64_t signs = offset < kSignGroup ? early : late;
        const double value = F::Decode(vectors[i].Get(j));
        squares = __fma_rn(value, value, squares);
        sums[BucketOf(offset, signs)][threadIdx.x] +=
            Float64::Decode(Float64::Encode(value) ^ signs >> offset % kSignGroup << 63);
      }
    }
  }

  sums[kBuckets][threadIdx.x] = squares;
  __syncthreads();
  constexpr unsigned kWarps = kBlockThreads / kWarpThreads;
  const unsigned lane = threadIdx.x % kWarpThreads;
  for (unsigned row = threadIdx.x / kWarpThreads; row <= kBuckets; row += kWarps) {
    double total = 0;
    for (unsigned column = lane; column < kBlockThreads; column += kWarpThreads) {
      total += sums[row][column];
    }
    total = AddAcrossLanes(total);
    if (lane == 0) atomicAdd(reinterpret_cast<double*>(task.target) + row, total * weight);
  }
}

template <typename F>
__global__ void __launch_bounds__(kBlockThreads, kProjectBlocks) ProjectPass(ProjectLaunch launch) {
  ProjectTiles<F>(launch.task, blockIdx.x, INT64_MAX, gridDim.x, launch.weight);
}

// It is queued before anyone knows whether it is wanted, and seldom is.
template <typename F>
__global__ void __launch_bounds__(kBlockThreads, kQueuedProjectBlocks)
    QueuedProjectPass(Launch launch) {
  if (launch.decision->projects == 0) return;
  ForEachTask(launch, [&](Task task, int64_t begin, int64_t end) {
    task.position += launch.decision->salt;
    ProjectTiles<F>(task, begin, end, 1, 1);
    __syncthreads();  // The next tensor has its sums in the same place.
  });
}

}  // namespace

Kernel ReadKernel(DType dtype, bool checksum) {
  return WithFormat(dtype, [checksum](auto format) {
    using F = decltype(format);
    if (checksum)
      return Kernel{ReadPass<F, true>, WarpTile<F>::kTileElements, kReadBlocks<F, true>};
    return Kernel{ReadPass<F, false>, WarpTile<F>::kTileElements, kReadBlocks<F, false>};
  });
}

KernelOf<ProjectLaunch> ProjectKernel(DType dtype) {
  return WithFormat(dtype, [](auto format) {
    using F = decltype(format);
    return KernelOf<ProjectLaunch>{ProjectPass<F>, WarpTile<F>::kTileElements, kProjectBlocks};
  });
}

Kernel QueuedProjectKernel(DType dtype) {
  return WithFormat(dtype, [](auto format) {
    using F = decltype(format);
    return Kernel{QueuedProjectPass<F>, WarpTile<F>::kTileElements, kQueuedProjectBlocks};
  });
}

Kernel TermsKernel(DType dtype) {
  if (dtype == DType::kFloat32) {
    return {TermsPass<Float32>, WarpTile<Float32>::kTileElements, kTermsBlocks};
  }
  return {TermsPass<Float64>, WarpTile<Float64>::kTileElements, kTermsBlocks};
}

}  // namespace gradcoord::kernels::cuda
