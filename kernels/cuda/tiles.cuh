#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "cuda/launch.h"

// Finding a block's tiles, and moving their elements between memory and registers.
namespace gradcoord::kernels::cuda {

// Calls visit(task, begin, end) for this block's tiles of each task, numbered from the task's
// first.
template <typename Visit>
__device__ __forceinline__ void ForEachTask(const Launch& launch, const Visit& visit) {
  int64_t tile = launch.tiles * blockIdx.x / gridDim.x;
  const int64_t end = launch.tiles * (blockIdx.x + 1) / gridDim.x;
  int64_t index = 0;
  for (int64_t last = launch.count - 1; index < last;) {
    const int64_t middle = (index + last) / 2;
    if (launch.tasks[middle].end_tile <= tile) {
      index = middle + 1;
    } else {
      last = middle;
    }
  }
  for (; tile < end; ++index) {
    const Task task = launch.tasks[index];
    const int64_t stop = task.end_tile < end ? task.end_tile : end;
    visit(task, tile - task.first_tile, stop - task.first_tile);
    tile = stop;
  }
}

// Whether the element at `index`, which need not exist, lies at a multiple of `bytes`.
template <typename Bits>
__device__ __forceinline__ bool IsAligned(const std::byte* data, int64_t index, size_t bytes) {
  return (reinterpret_cast<uintptr_t>(data) + index * sizeof(Bits)) % bytes == 0;
}

// Left to cut a register down for a byte store, ptxas converts its value, and does not take its
// bits, if it came from a 16-bit float. So the PTX masks each byte as an integer, which leaves the
// store nothing to cut. This is assembly because nvcc would drop the mask as needless.
__device__ __forceinline__ std::byte LowByte(uint32_t word) {
#ifdef __CUDA_ARCH__
  asm("and.b32 %0, %0, 255;" : "+r"(word));
#endif
  return static_cast<std::byte>(word);
}

template <typename Bits>
__device__ __forceinline__ void StoreBytes(std::byte* data, int64_t index, Bits bits) {
#pragma unroll
  for (size_t i = 0; i < sizeof(Bits); ++i) {
    data[index * sizeof(Bits) + i] = LowByte(static_cast<uint32_t>(bits >> 8 * i));
  }
}

// Neighbouring elements that fill whole vectors. Indices must be constants after unrolling, or the
// words would leave the registers.
template <typename F, int kCount>
class Pack {
 public:
  using Bits = typename F::Bits;

  __device__ __forceinline__ Bits Get(int i) const {
    if constexpr (sizeof(Bits) == 2) {
      return static_cast<Bits>(words_[i / 2] >> (i % 2 * 16));
    } else if constexpr (sizeof(Bits) == 4) {
      return words_[i];
    } else {
      return Bits{words_[2 * i + 1]} << 32 | words_[2 * i];
    }
  }

  __device__ __forceinline__ uint32_t word(int i) const { return words_[i]; }

  // Each element is set at most once, in a pack that was never loaded.
  __device__ __forceinline__ void Set(int i, Bits bits) {
    if constexpr (sizeof(Bits) == 2) {
      words_[i / 2] |= uint32_t{bits} << (i % 2 * 16);
    } else if constexpr (sizeof(Bits) == 4) {
      words_[i] = bits;
    } else {
      words_[2 * i] = static_cast<uint32_t>(bits);
      words_[2 * i + 1] = static_cast<uint32_t>(bits >> 32);
    }
  }

  // Whether the `count` elements from `first` all exist, and start on a vector's boundary.
  static __device__ __forceinline__ bool IsWhole(const std::byte* data, int64_t first, int count,
                                                 int64_t size) {
    return first >= 0 && first + count <= size && IsAligned<Bits>(data, first, kVectorBytes);
  }

  __device__ __forceinline__ void LoadWhole(const std::byte* data, int64_t first) {
    const auto* vectors = reinterpret_cast<const uint4*>(data + first * sizeof(Bits));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 vector = __ldca(vectors + i);
      words_[4 * i] = vector.x;
      words_[4 * i + 1] = vector.y;
      words_[4 * i + 2] = vector.z;
      words_[4 * i + 3] = vector.w;
    }
  }

  __device__ __forceinline__ void StoreWhole(std::byte* data, int64_t first) const {
    auto* vectors = reinterpret_cast<uint4*>(data + first * sizeof(Bits));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      __stwb(vectors + i,
             uint4{words_[4 * i], words_[4 * i + 1], words_[4 * i + 2], words_[4 * i + 3]});
    }
  }

  // Elements outside [0, size) read as zeros. `data` is a multiple of an element's size.
  __device__ __forceinline__ void Load(const std::byte* data, int64_t first, int64_t size) {
    if (IsWhole(data, first, kCount, size)) return LoadWhole(data, first);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (Exists(first + i, size)) Set(i, reinterpret_cast<const Bits*>(data)[first + i]);
    }
  }

  // The same at any address.
  __device__ __forceinline__ void LoadOdd(const std::byte* data, int64_t first, int64_t size) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (Exists(first + i, size)) Set(i, F::Load(data, first + i));
    }
  }

  // Elements outside [0, size) are left out. `data` is a multiple of an element's size.
  __device__ __forceinline__ void Store(std::byte* data, int64_t first, int64_t size) const {
    if (IsWhole(data, first, kCount, size)) return StoreWhole(data, first);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (Exists(first + i, size)) reinterpret_cast<Bits*>(data)[first + i] = Get(i);
    }
  }

  static __device__ __forceinline__ bool Exists(int64_t index, int64_t size) {
    return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
  }

 private:
  static constexpr int kVectors = kCount * sizeof(Bits) / kVectorBytes;

  uint32_t words_[4 * kVectors] = {};
};

}  // namespace gradcoord::kernels::cuda
