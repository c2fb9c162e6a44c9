// The write pass and the add pass.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "cuda/launch.h"
#include "cuda/tiles.cuh"
#include "src/elements.h"
#include "src/formats.h"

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
  using Sources = Pack<Source, kPerPack>;
  using Targets = Pack<Target, kPerPack>;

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
      const To result = combine(index < task.size ? Source::Load(task.source, index) : From{0},
                                read_target ? Target::Load(task.target, index) : To{0});
      StoreBytes(task.target, index, result);
    }
  }
};

template <typename Source, typename Target>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks) ScalePass(Launch launch) {
  using T = Tile<Source, Target>;
  const bool is_queued = launch.decision != nullptr;
  const Factor factor = is_queued ? launch.decision->factor : launch.factor;
  const bool clears = is_queued && launch.decision->clears != 0;
  const bool is_one = factor.mantissa == 1 && factor.exponent == 0;
  const Scaler<Source, Target> scaler(factor);
  const auto multiply = [=](auto source, auto /*held*/) { return scaler.Multiply(source); };
  const auto scale = [=](auto source, auto /*held*/) { return scaler.Scale(source); };
  ForEachTask(launch, [&](Task task, int64_t begin, int64_t end) {
    if (clears) task.size = 0;  // All is padding.
    if (is_one && task.source == task.target) {
      if (task.size == task.extent) return;
      const int64_t padded_tile = (task.lead + task.size) / T::kElements;
      if (begin < padded_tile) begin = padded_tile;
    }
    if (scaler.fits() && !T::IsOdd(task)) {
      for (int64_t tile = begin; tile < end; ++tile) T::ByPacks(task, tile, false, multiply);
    } else {
      for (int64_t tile = begin; tile < end; ++tile) T::ByBytes(task, tile, false, scale);
    }
  });
}

template <typename Source, typename Target>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks) AddPass(Launch launch) {
  using T = Tile<Source, Target>;
  ForEachTask(launch, [](const Task& task, int64_t begin, int64_t end) {
    const bool adds = !task.overwrite;
    const auto add = [adds](auto source, auto held) {
      return AddElement<Source, Target>(source, held, adds);
    };
    if (!T::IsOdd(task)) {
      for (int64_t tile = begin; tile < end; ++tile) T::ByPacks(task, tile, adds, add);
    } else {
      for (int64_t tile = begin; tile < end; ++tile) T::ByBytes(task, tile, adds, add);
    }
  });
}

template <typename Source, typename Target>
Kernel Writing(Factor factor) {
  Kernel kernel{ScalePass<Source, Target>, Tile<Source, Target>::kElements, kResidentBlocks};
  // With a factor of one, a 16-bit target is only padding, which either kernel clears.
  if constexpr (sizeof(typename Target::Bits) > 2) {
    if (factor.is_one()) kernel.function = AddPass<Source, Target>;
  }
  return kernel;
}

}  // namespace

Kernel WriteKernel(DType source, DType target, Factor factor) {
  return WithFormats(source, target, [factor](auto from, auto to) {
    return Writing<decltype(from), decltype(to)>(factor);
  });
}

Kernel ScaleKernel(DType source, DType target) { return WriteKernel(source, target, {0, 0}); }

}  // namespace gradcoord::kernels::cuda
