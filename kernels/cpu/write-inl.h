// The vector write pass and add pass, with the bits of src/elements.h. Only instruction_sets.cc
// includes it, once for each instruction set. Each loop returns how many elements it wrote.

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cpu/passes.h"
#include "cpu/vectors-inl.h"
#include "src/elements.h"
#include "src/formats.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace gradcoord::kernels::cpu::HWY_NAMESPACE {

template <typename Source, typename Target, bool kAdds>
size_t AddVectors(const std::byte* source, std::byte* target, size_t count) {
  const hn::ScalableTag<std::common_type_t<typename Source::Real, typename Target::Real>> d;
  const size_t whole = count - count % hn::Lanes(d);
#pragma GCC unroll 4
  for (size_t i = 0; i < whole; i += hn::Lanes(d)) {
    auto sum = LoadReals<Source>(d, source, i);
    if (kAdds) sum = hn::Add(sum, LoadReals<Target>(d, target, i));
    StoreReals<Target>(sum, target, i);
  }
  return whole;
}

template <typename Source, typename Target, typename Real>
size_t ScaleVectors(const std::byte* source, std::byte* target, size_t count, Real multiplier) {
  const hn::ScalableTag<Real> d;
  const auto factor = hn::Set(d, multiplier);
  const size_t whole = count - count % hn::Lanes(d);
#pragma GCC unroll 4
  for (size_t i = 0; i < whole; i += hn::Lanes(d)) {
    PrefetchAhead<1>(source + i * sizeof(typename Source::Bits));
    StoreReals<Target>(hn::Mul(LoadReals<Source>(d, source, i), factor), target, i);
  }
  return whole;
}

// Multiplies float32 bit patterns, and leaves the nearest bfloat16 in each word's upper half.
HWY_INLINE hn::Vec<Words> ScaleUpperHalves(hn::Vec<Words> words, hn::Vec<Floats> factor) {
  const auto product = hn::BitCast(Words(), hn::Mul(hn::BitCast(Floats(), words), factor));
  const auto odd = hn::And(hn::ShiftRight<16>(product), hn::Set(Words(), 1));
  return hn::Add(hn::Add(product, hn::Set(Words(), 0x7fff)), odd);
}

// A word holds two elements, so nothing moves between lanes.
inline size_t ScaleBFloat16(const std::byte* source, std::byte* target, size_t count,
                            float multiplier) {
  constexpr size_t kStep = 2 * hn::MaxLanes(Words());
  const auto factor = hn::Set(Floats(), multiplier);
  const auto upper_half = hn::Set(Words(), 0xffff0000);
  const size_t whole = count - count % kStep;
  for (size_t i = 0; i < whole; i += kStep) {
    PrefetchAhead<1>(source + 2 * i);
    const auto pairs = LoadAt(Words(), source + 2 * i);
    const auto lower = ScaleUpperHalves(hn::ShiftLeft<16>(pairs), factor);
    const auto upper = ScaleUpperHalves(hn::And(pairs, upper_half), factor);
    StoreAt(hn::OrAnd(hn::ShiftRight<16>(lower), upper, upper_half), target + 2 * i);
  }
  return whole;
}

template <typename Source, typename Target>
size_t WriteVectors(const AddTask& task, Factor factor) {
  const auto* source = static_cast<const std::byte*>(task.source.data);
  auto* target = static_cast<std::byte*>(task.target.data);
  const size_t count = task.source.size;
  const Scaler<Source, Target> scaler(factor);
  if (!scaler.fits() || (std::is_same_v<Source, Float16> && !kConvertsFloat16)) return 0;
  if constexpr (std::is_same_v<Target, BFloat16>) {
    return ScaleBFloat16(source, target, count, scaler.multiplier());
  } else if (!factor.is_one()) {
    return ScaleVectors<Source, Target>(source, target, count, scaler.multiplier());
  } else {
    return task.overwrite ? AddVectors<Source, Target, false>(source, target, count)
                          : AddVectors<Source, Target, true>(source, target, count);
  }
}

inline void Write(const AddTask& task, Factor factor) {
  const auto& [source, target, overwrite] = task;
  const int64_t done = WithFormats(
      source.dtype, target.dtype,
      [&]<typename From, typename To>(From, To) { return WriteVectors<From, To>(task, factor); });
  if (done == source.size) return;
  PortableWrite({Part(source, done, source.size), Part(target, done, target.size), overwrite},
                factor);
}

}  // namespace gradcoord::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
