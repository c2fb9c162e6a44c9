#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/launch.h"
#include "cuda/warp_sum.cuh"
#include "src/positions.h"

namespace gradcoord::kernels::cuda {

// One thread's part of the checksum of src/positions.h. Its vectors lie whole rows apart, so each
// of their words stays in one column.
template <typename F>
class ThreadChecksum {
 public:
  // Positions are those of a vector's first byte. This one may be any of the thread's.
  __device__ __forceinline__ explicit ThreadChecksum(uint64_t position)
      : offset_(position % kRowBytes) {}

  template <typename Vector>
  __device__ __forceinline__ void Add(const Vector& vector, uint64_t position) {
    const auto row = static_cast<uint32_t>(position / kRowBytes);
    const uint32_t weight = RowWeight(row);
    const uint32_t next_weight = RowWeight(row + 1);
    uint32_t before = 0;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const uint32_t own = i < kWords ? vector.word(i) : 0;
      const uint32_t word = kSums > kWords && offset_ % 4 != 0 ? own << 16 | before >> 16 : own;
      sums_[i] += uint64_t{word} * (offset_ / 4 + i < kColumns ? weight : next_weight);
      before = own;
    }
  }

  // All threads of a warp call it together.
  __device__ __forceinline__ void AddWarpTo(Word* checksum) const {
    Word total = 0;
#pragma unroll
    for (int i = 0; i < kSums; ++i) total += sums_[i] * ColumnWeight((offset_ / 4 + i) % kColumns);
    total = AddAcrossLanes(total);
    if (threadIdx.x % kWarpThreads == 0 && total != 0) atomicAdd(checksum, total);
  }

 private:
  static constexpr int kWords = kVectorBytes / 4;
  // A vector of 16-bit elements may start in the middle of a word.
  static constexpr int kSums = sizeof(typename F::Bits) == 2 ? kWords + 1 : kWords;

  unsigned offset_;
  uint64_t sums_[kSums] = {};
};

}  // namespace gradcoord::kernels::cuda
