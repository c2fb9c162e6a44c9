// The vector write pass, with the same bits as PortableWrite. Highway includes this once for each
// instruction set. Each loop returns how many elements it wrote.

#if defined(GRADCOORD_KERNELS_CPU_WRITE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRADCOORD_KERNELS_CPU_WRITE_INL_H
#undef GRADCOORD_KERNELS_CPU_WRITE_INL_H
#else
#define GRADCOORD_KERNELS_CPU_WRITE_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>

#include "cpu/formats.h"
#include "cpu/passes.h"
#include "cpu/vectors-inl.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace gradcoord::kernels::cpu::HWY_NAMESPACE {

template <typename Source, typename Target>
size_t WriteWide(WriteRun run, double multiplier) {
  const DoubleVec factor = hn::Set(Doubles(), multiplier);
  const size_t whole = run.count - run.count % kLanes;
#pragma GCC unroll 4
  for (size_t i = 0; i < whole; i += kLanes) {
    PrefetchAhead<1>(run.source + i * sizeof(typename Source::Bits));
    const DoubleVec product = hn::Mul(LoadDoubles<Source>(run.source, i), factor);
    StoreDoubles<Target>(product, run.target + i * sizeof(typename Target::Bits));
  }
  return whole;
}

inline size_t WriteFloat16(WriteRun run, double multiplier) {
  constexpr size_t kStep = hn::MaxLanes(Floats());
  const auto factor = hn::Set(Floats(), static_cast<float>(multiplier));
  const size_t whole = run.count - run.count % kStep;
#pragma GCC unroll 4
  for (size_t i = 0; i < whole; i += kStep) {
    PrefetchAhead<1>(run.source + 2 * i);
    const auto product = hn::Mul(LoadFloats<Float16>(Floats(), run.source, i), factor);
    StoreAt(hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), product), run.target + 2 * i);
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
inline size_t WriteBFloat16(WriteRun run, double multiplier) {
  constexpr size_t kStep = 2 * hn::MaxLanes(Words());
  const auto factor = hn::Set(Floats(), static_cast<float>(multiplier));
  const auto upper_half = hn::Set(Words(), 0xffff0000);
  const size_t whole = run.count - run.count % kStep;
  for (size_t i = 0; i < whole; i += kStep) {
    PrefetchAhead<1>(run.source + 2 * i);
    const auto pairs = LoadAt(Words(), run.source + 2 * i);
    const auto lower = ScaleUpperHalves(hn::ShiftLeft<16>(pairs), factor);
    const auto upper = ScaleUpperHalves(hn::And(pairs, upper_half), factor);
    StoreAt(hn::OrAnd(hn::ShiftRight<16>(lower), upper, upper_half), run.target + 2 * i);
  }
  return whole;
}

template <typename Target>
size_t WriteTo(const WriteRun& run, double multiplier) {
  if (run.source_type == DType::kFloat16) return WriteWide<Float16, Target>(run, multiplier);
  if (run.source_type == DType::kBFloat16) return WriteWide<BFloat16, Target>(run, multiplier);
  if (run.source_type == DType::kFloat32) return WriteWide<Float32, Target>(run, multiplier);
  return WriteWide<Float64, Target>(run, multiplier);
}

inline size_t WriteVectors(const WriteRun& run, double multiplier) {
  if (multiplier == 0 || (run.source_type == DType::kFloat16 && !kConvertsFloat16)) return 0;
  if (run.target_type == DType::kFloat16) return WriteFloat16(run, multiplier);
  if (run.target_type == DType::kBFloat16) return WriteBFloat16(run, multiplier);
  if (run.target_type == DType::kFloat32) return WriteTo<Float32>(run, multiplier);
  return WriteTo<Float64>(run, multiplier);
}

inline void Write(const WriteRun& run, Factor factor) {
  const size_t done = WriteVectors(run, Multiplier(factor, run.target_type));
  if (done < run.count) PortableWrite(run.After(done), factor);
}

}  // namespace gradcoord::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
