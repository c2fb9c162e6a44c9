// The write pass and the add pass. They round where cpu/portable.cc does.

#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "cuda/formats.cuh"
#include "cuda/launch.h"
#include "cuda/tiles.cuh"

namespace gradcoord::kernels::cuda {
namespace {

constexpr int kResidentBlocks = 6;  // Leaves a thread 80 registers.

// A thread takes 64 bytes of the wider type, in packs of one vector of the narrower.
template <typename Source, typename Target>
struct Tile {
  using From = typename Source::Bits;
  using To = typename Target::Bits;
  static constexpr int kPerPack = kVectorBytes / std::min(sizeof(From), sizeof(To));
  static constexpr int kPacks = 64 / std::max(sizeof(From), sizeof(To)) / kPerPack;
  static constexpr int kElements = kBlockThreads * kPacks * kPerPack;
  using Sources = Pack<From, kPerPack>;
  using Targets = Pack<To, kPerPack>;

  static __device__ __forceinline__ bool IsOdd(const Task& task) {
    return !IsAligned<From>(task.source, 0, sizeof(From)) ||
           !IsAligned<To>(task.target, 0, sizeof(To));
  }

  // Sets each target to combine(source, target). Padding's source is zero, and so is a target that
  // is not read.
  template <typename Combine>
  static __device__ __forceinline__ void ByPacks(const Task& task, int64_t tile, bool read_target,
                                                 const Combine& combine) {
    const int64_t first = tile * kElements - task.lead;
    const int64_t own = first + static_cast<int>(threadIdx.x) * kPerPack;
    constexpr int kStride = kBlockThreads * kPerPack;
    const bool whole = Sources::IsWhole(task.source, first, kElements, task.size) &&
                       Targets::IsWhole(task.target, first, kElements, task.extent);
    Sources sources[kPacks];
    Targets held[kPacks];
    if (whole) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        sources[i].LoadWhole(task.source, own + i * kStride);
        if (read_target) held[i].LoadWhole(task.target, own + i * kStride);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        sources[i].Load(task.source, own + i * kStride, task.size);
        if (read_target) held[i].Load(task.target, own + i * kStride, task.extent);
      }
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      Targets results;
#pragma unroll
      for (int j = 0; j < kPerPack; ++j) results.Set(j, combine(sources[i].Get(j), held[i].Get(j)));
      if (whole) {
        results.StoreWhole(task.target, own + i * kStride);
      } else {
        results.Store(task.target, own + i * kStride, task.extent);
      }
    }
  }

  // The same at any address, and without unrolling, for what is seldom needed.
  template <typename Combine>
  static __device__ __forceinline__ void ByBytes(const Task& task, int64_t tile, bool read_target,
                                                 const Combine& combine) {
#pragma unroll 1
    for (int i = threadIdx.x; i < kElements; i += kBlockThreads) {
      const int64_t index = tile * kElements - task.lead + i;
      if (!Targets::Exists(index, task.extent)) continue;
      const To result = combine(index < task.size ? LoadBytes<From>(task.source, index) : From{0},
                                read_target ? LoadBytes<To>(task.target, index) : To{0});
      StoreBytes(task.target, index, result);
    }
  }
};

// value * mantissa * 2^exponent, where only the result can overflow or underflow.
__device__ inline double ScaleApart(double value, double mantissa, int exponent) {
  constexpr int kFar = 1100;  // Past either end of float64.
  int own = 0;
  const double product = frexp(value, &own) * mantissa;
  const int sum = own + exponent;
  const int shift = sum < -kFar ? -kFar : sum > kFar ? kFar : sum;
  return product * PowerOfTwo(shift / 2) * PowerOfTwo(shift - shift / 2);
}

template <typename Source, typename Target>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks) ScalePass(Launch launch) {
  using T = Tile<Source, Target>;
  using Product = std::conditional_t<sizeof(typename T::To) == 2, Float32, Float64>;
  using Real = typename Product::Real;
  using Result = typename Target::Real;
  const double mantissa = static_cast<Real>(launch.factor.mantissa);
  const int exponent = launch.factor.exponent;
  // The top exponent is left out because a mantissa can round up to 2.
  const bool fits = exponent > -Product::kBias && exponent < Product::kBias;
  const auto multiplier = static_cast<Real>(mantissa * PowerOfTwo(fits ? exponent : 0));
  const auto multiply = [=](typename T::From source, typename T::To /*held*/) {
    return Target::Encode(static_cast<Result>(Source::Decode(source) * multiplier));
  };
  const auto multiply_any = [=](typename T::From source, typename T::To held) {
    if (fits) return multiply(source, held);
    return Target::Encode(
        static_cast<Result>(ScaleApart(Source::Decode(source), mantissa, exponent)));
  };
  ForEachTask(launch, [&](const Task& task, int64_t begin, int64_t end) {
    if (fits && !T::IsOdd(task)) {
      for (int64_t tile = begin; tile < end; ++tile) T::ByPacks(task, tile, false, multiply);
    } else {
      for (int64_t tile = begin; tile < end; ++tile) T::ByBytes(task, tile, false, multiply_any);
    }
  });
}

template <typename Source, typename Target>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks) AddPass(Launch launch) {
  using T = Tile<Source, Target>;
  using Result = typename Target::Real;
  ForEachTask(launch, [](const Task& task, int64_t begin, int64_t end) {
    const bool adds = !task.overwrite;
    // Two float32 values have the same sum whether or not it passes through float64.
    const auto add = [adds](typename T::From source, typename T::To held) {
      const auto value = Source::Decode(source);
      return Target::Encode(static_cast<Result>(adds ? value + Target::Decode(held) : value));
    };
    if (!T::IsOdd(task)) {
      for (int64_t tile = begin; tile < end; ++tile) T::ByPacks(task, tile, adds, add);
    } else {
      for (int64_t tile = begin; tile < end; ++tile) T::ByBytes(task, tile, adds, add);
    }
  });
}

template <typename Source, typename Target>
Kernel Scaling() {
  return {ScalePass<Source, Target>, Tile<Source, Target>::kElements, kResidentBlocks};
}

template <typename Source, typename Target>
Kernel Adding() {
  return {AddPass<Source, Target>, Tile<Source, Target>::kElements, kResidentBlocks};
}

}  // namespace

Kernel ScaleKernel(DType source, DType target) {
  return WithFormat(source, [target](auto format) {
    using Source = decltype(format);
    if (target == DType::kFloat32) return Scaling<Source, Float32>();
    if (target == DType::kFloat64) return Scaling<Source, Float64>();
    return Scaling<Source, Source>();
  });
}

Kernel AddKernel(DType source, DType target) {
  return WithFormat(source, [target](auto format) {
    using Source = decltype(format);
    return target == DType::kFloat32 ? Adding<Source, Float32>() : Adding<Source, Float64>();
  });
}

}  // namespace gradcoord::kernels::cuda
