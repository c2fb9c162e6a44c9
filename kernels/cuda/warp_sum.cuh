#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "cuda/launch.h"
#include "src/formats.h"

// An exact sum that a warp keeps in its registers.
//
// A thread adds up to 32 terms to a few slices: float64 accumulators that start at a large
// constant, so that each rounds a term to a fixed grid and counts grid steps in its low bits. What
// one rounds away is exact, and goes to the next. The warp's largest value places the grids, so the
// counts of its threads add as integers. Their total joins a fixed-point number, of which lane i
// holds digit i. Nothing touches memory until the block has finished with the tensor.
namespace gradcoord::kernels::cuda {

inline constexpr unsigned kAllLanes = 0xffffffff;

__device__ __forceinline__ uint32_t WarpMax(uint32_t value) {
  return __reduce_max_sync(kAllLanes, value);
}

__device__ __forceinline__ uint64_t WarpMax(uint64_t value) {
  const uint32_t high = WarpMax(static_cast<uint32_t>(value >> 32));
  return uint64_t{high} << 32 | WarpMax(value >> 32 == high ? static_cast<uint32_t>(value) : 0);
}

// Each value is within +-2^50.
__device__ __forceinline__ int64_t WarpTotal(int64_t value) {
  constexpr int kHalf = 26;  // Leaves room for 32 of each half in an int.
  const int low = __reduce_add_sync(kAllLanes, static_cast<int>(value & ((1 << kHalf) - 1)));
  const int high = __reduce_add_sync(kAllLanes, static_cast<int>(value >> kHalf));
  return high * (int64_t{1} << kHalf) + low;
}

template <typename Value>
__device__ __forceinline__ Value AddAcrossLanes(Value value) {
#pragma unroll
  for (int step = kWarpThreads / 2; step > 0; step /= 2)
    value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

// Sums values of the format F, or their squares. All threads of a warp make each call together.
template <typename F, bool kSquares>
class WarpSum {
 public:
  using Real = typename F::Real;
  using Wide = std::conditional_t<sizeof(Real) == 8, Float64, Float32>;
  using Key = typename Wide::Bits;  // A magnitude's bits, which sort as it does, with NaN last.

  // Of each thread, in a call of Add. A float64's square is two terms.
  static constexpr int kValues = sizeof(Real) == 8 ? 16 : 32;

  static __device__ __forceinline__ Key Magnitude(Real value) {
    return Wide::Encode(value) & (~Key{0} >> 1);
  }

  // Returns the warp's largest magnitude, and adds nothing if that is not finite. Spoils `values`.
  __device__ __forceinline__ Key Add(Real (&values)[kValues]) {
    Key high = 0;
    Key negated_low = 0;  // Negating reverses the order of all but zero, which needs no slice.
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      high = Larger(high, Magnitude(values[i]));
      negated_low = Larger(negated_low, -Magnitude(values[i]));
    }
    const Key largest = WarpMax(high);
    if (largest == 0 || largest >= Wide::kInfinity) return largest;
    const Key smallest = -WarpMax(negated_low);

    // Seldom, the values lie too far apart for one set of slices. Then the largest go first.
    Key top = largest;
    while (smallest < Floor(top)) {
      Slices slices(top);
      const Key floor = Floor(top);
      high = 0;
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const bool now = Magnitude(values[i]) >= floor;
        slices.Add(now ? values[i] : 0);
        values[i] = now ? 0 : values[i];
        high = Larger(high, Magnitude(values[i]));
      }
      Collect(slices);
      top = WarpMax(high);
    }
    Slices slices(top);
#pragma unroll
    for (int i = 0; i < kValues; ++i) slices.Add(values[i]);
    Collect(slices);
    return largest;
  }

  // Adds the sums of the block's warps to a record, with one atomic for each digit that is not
  // zero. All threads of the block call it.
  __device__ __forceinline__ void AddBlockTo(Word* record) const {
    constexpr int kWarps = kBlockThreads / kWarpThreads;
    __shared__ int64_t staged[kWarps][kRows * kWarpThreads];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      staged[threadIdx.x / kWarpThreads][DigitOf(row)] = digits_[row];
    }
    __syncthreads();
    for (int digit = threadIdx.x; digit < kDigits; digit += kBlockThreads) {
      // Carrying here keeps a record from overflowing, however long the tensor.
      int64_t total = 0;
      for (int warp = 0; warp < kWarps; ++warp) {
        total += static_cast<uint32_t>(staged[warp][digit]);
        if (digit > 0) total += staged[warp][digit - 1] >> SumShape::kDigitBits;
      }
      if (total != 0) atomicAdd(record + kFirstDigitWord + digit, static_cast<Word>(total));
    }
    __syncthreads();  // The next tensor stages its digits in the same place.
  }

 private:
  static constexpr SumShape Shape() {
    return kSquares ? SquaresShape(F::kType) : TermsShape(F::kType);
  }
  static constexpr int kSlices = Shape().slices;
  static constexpr int kDigits = Shape().Digits();
  static constexpr int kRows = (kDigits + kWarpThreads - 1) / kWarpThreads;

  static __device__ __forceinline__ Key Larger(Key a, Key b) { return a > b ? a : b; }

  static __device__ __forceinline__ int DigitOf(int row) {
    return row * kWarpThreads + static_cast<int>(threadIdx.x % kWarpThreads);
  }

  // The smallest magnitude that shares slices with `top`. Subnormals go with the first exponent.
  static __device__ __forceinline__ Key Floor(Key top) {
    const int field = static_cast<int>(top >> Wide::kFractionBits) - Shape().Spread();
    return field <= 1 ? 0 : static_cast<Key>(field) << Wide::kFractionBits;
  }

  class Slices {
   public:
    __device__ __forceinline__ explicit Slices(Key top)
        : top_(static_cast<int>(Larger(top >> Wide::kFractionBits, 1)) - Wide::kBias) {
#pragma unroll
      for (int i = 0; i < kSlices; ++i) sums_[i] = Float64::Decode(Start(i));
    }

    __device__ __forceinline__ void Add(Real value) {
      const double x = kScaled ? value * PowerOfTwo(1 - top_) : value;
      if constexpr (!kSquares) {
        AddFrom(0, x);
      } else if constexpr (kScaled) {
        const double square = x * x;
        AddFrom(0, square);
        AddFrom(1, __fma_rn(x, x, -square));
      } else {
        const double sum = __fma_rn(x, x, sums_[0]);
        AddFrom(1, __fma_rn(x, x, sums_[0] - sum));
        sums_[0] = sum;
      }
    }

    // A slice holds Count units of 2^Grid.
    __device__ __forceinline__ int Grid(int slice) const { return Shape().Grid(top_, slice); }
    __device__ __forceinline__ int64_t Count(int slice) const {
      return static_cast<int64_t>(Float64::Encode(sums_[slice]) - Start(slice));
    }

   private:
    // float64 values are scaled to an exponent of at most 1, so that no term leaves the type.
    static constexpr bool kScaled = sizeof(Real) == 8;

    // 1.5 * 2^52 units. A term is at most 2^45 of them, so 32 terms cannot change the exponent.
    __device__ __forceinline__ uint64_t Start(int slice) const {
      const int exponent = Shape().Grid(kScaled ? 1 : top_, slice) + Float64::kFractionBits;
      return Float64::Encode(PowerOfTwo(exponent)) | uint64_t{1} << (Float64::kFractionBits - 1);
    }

    __device__ __forceinline__ void AddFrom(int first, double term) {
#pragma unroll
      for (int i = first; i < kSlices - 1; ++i) {
        const double sum = sums_[i] + term;
        term += sums_[i] - sum;
        sums_[i] = sum;
      }
      sums_[kSlices - 1] += term;
    }

    int top_;
    double sums_[kSlices];
  };

  __device__ __forceinline__ void Collect(const Slices& slices) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int64_t total = WarpTotal(slices.Count(slice));
      const auto position = static_cast<unsigned>(slices.Grid(slice) - Shape().Lowest());
      const int first = static_cast<int>(position / SumShape::kDigitBits);
      const int shift = static_cast<int>(position % SumShape::kDigitBits);
      const uint32_t low = static_cast<uint32_t>(total) << shift;
      const int64_t rest = total >> (SumShape::kDigitBits - shift);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const int place = DigitOf(row) - first;
        if (place == 0) digits_[row] += low;
        if (place == 1) digits_[row] += static_cast<uint32_t>(rest);
        if (place == 2) digits_[row] += rest >> SumShape::kDigitBits;  // Carries the sign.
      }
    }
  }

  // Carries wait in the upper halves, which a warp would have to read about a terabyte to fill.
  int64_t digits_[kRows] = {};
};

}  // namespace gradcoord::kernels::cuda
