// The vector add pass, with the same bits as PortableAdd. Highway includes this once for each
// instruction set. Each loop returns how many elements it wrote.

#if defined(GRADCOORD_KERNELS_CPU_ADD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRADCOORD_KERNELS_CPU_ADD_INL_H
#undef GRADCOORD_KERNELS_CPU_ADD_INL_H
#else
#define GRADCOORD_KERNELS_CPU_ADD_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <type_traits>

#include "cpu/formats.h"
#include "cpu/passes.h"
#include "cpu/vectors-inl.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace gradcoord::kernels::cpu::HWY_NAMESPACE {

// Adds one vector. The float64 sum of two float32 values rounds to their float32 sum, so only a
// float64 operand needs the wider lanes.
template <typename Source, typename Target, bool kOverwrite>
struct Adder {
  static constexpr bool kWide = std::is_same_v<Source, Float64> || std::is_same_v<Target, Float64>;
  static constexpr size_t kStep = kWide ? kLanes : hn::MaxLanes(Floats());

  static HWY_INLINE void At(const WriteRun& run, size_t index) {
    std::byte* address = run.target + index * sizeof(typename Target::Bits);
    if constexpr (kWide) {
      DoubleVec sum = LoadDoubles<Source>(run.source, index);
      if (!kOverwrite) sum = hn::Add(sum, LoadDoubles<Target>(run.target, index));
      StoreDoubles<Target>(sum, address);
    } else {
      auto sum = LoadFloats<Source>(Floats(), run.source, index);
      if (!kOverwrite) sum = hn::Add(sum, LoadAt(Floats(), address));
      StoreAt(sum, address);
    }
  }
};

template <typename Step>
size_t AddSteps(WriteRun run) {
  const size_t whole = run.count - run.count % Step::kStep;
#pragma GCC unroll 4
  for (size_t i = 0; i < whole; i += Step::kStep) Step::At(run, i);
  return whole;
}

template <typename Target, bool kOverwrite>
size_t AddTo(const WriteRun& run) {
  const DType dtype = run.source_type;
  if (dtype == DType::kFloat16) {
    return kConvertsFloat16 ? AddSteps<Adder<Float16, Target, kOverwrite>>(run) : 0;
  }
  if (dtype == DType::kBFloat16) return AddSteps<Adder<BFloat16, Target, kOverwrite>>(run);
  if (dtype == DType::kFloat32) return AddSteps<Adder<Float32, Target, kOverwrite>>(run);
  return AddSteps<Adder<Float64, Target, kOverwrite>>(run);
}

template <bool kOverwrite>
size_t AddVectors(const WriteRun& run) {
  return run.target_type == DType::kFloat32 ? AddTo<Float32, kOverwrite>(run)
                                            : AddTo<Float64, kOverwrite>(run);
}

inline void Add(const WriteRun& run, bool overwrite) {
  const size_t done = overwrite ? AddVectors<true>(run) : AddVectors<false>(run);
  if (done < run.count) PortableAdd(run.After(done), overwrite);
}

}  // namespace gradcoord::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
