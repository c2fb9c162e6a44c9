// Exact sums of float64 terms, a slice of their bits at a time. Highway includes this once for each
// instruction set.
//
// An accumulator that starts at 1.5 * 2^e and stays within [2^e, 2^(e+1)] rounds whatever it is
// given to a multiple of 2^(e-52), and counts those multiples in its low bits. What the rounding
// dropped is itself a float64, and goes to the next slice.

#if defined(GRADCOORD_KERNELS_CPU_SLICES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRADCOORD_KERNELS_CPU_SLICES_INL_H
#undef GRADCOORD_KERNELS_CPU_SLICES_INL_H
#else
#define GRADCOORD_KERNELS_CPU_SLICES_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>

#include "cpu/formats.h"
#include "cpu/vectors-inl.h"
#include "gradcoord/core/exact_sum.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace gradcoord::kernels::cpu::HWY_NAMESPACE {

// Independent accumulators, which hide the latency of an addition.
inline constexpr size_t kChains = 4;
inline constexpr size_t kStride = kChains * kLanes;
// Each lane of each accumulator takes at most 2^kHeadroomBits terms of a block.
inline constexpr int kHeadroomBits = 6;
inline constexpr size_t kBlock = kStride << kHeadroomBits;
inline constexpr int kSliceBits = 52 - kHeadroomBits;
inline constexpr int kLastSliceBits = 53 - kHeadroomBits;

// Terms that are multiples of 2^low, and at most 2^top in magnitude.
struct BitSpan {
  int top;
  int low;

  int bits() const { return top - low; }
};

// A source of terms has Load(index), AddTo(loaded, sum) with a single rounding, and
// Prefetch(index). This one is what earlier slices left over.
struct Remainders {
  const double* values;

  HWY_INLINE DoubleVec Load(size_t index) const { return hn::Load(Doubles(), values + index); }
  static HWY_INLINE DoubleVec AddTo(DoubleVec term, DoubleVec sum) { return hn::Add(term, sum); }
  HWY_INLINE void Prefetch(size_t /*index*/) const {}
};

// Takes the top kSliceBits bits of terms that are at most 2^top.
class Slice {
 public:
  HWY_INLINE explicit Slice(int top)
      : exponent_(top + kHeadroomBits + 1),
        anchor_(hn::Set(Doubles(), 1.5 * PowerOfTwo(exponent_))),
        sums_{anchor_, anchor_, anchor_, anchor_} {}

  // Returns the remainder.
  template <typename Terms>
  HWY_INLINE DoubleVec Take(size_t chain, DoubleVec loaded) {
    const DoubleVec before = sums_[chain];
    sums_[chain] = Terms::AddTo(loaded, before);
    return Terms::AddTo(loaded, hn::Sub(before, sums_[chain]));
  }

  HWY_INLINE void Flush(ExactSum& total) const {
    const hn::RebindToSigned<Doubles> d;
    auto units = hn::Zero(d);
#pragma GCC unroll 4
    for (const DoubleVec& sum : sums_) {
      units = hn::Add(units, hn::Sub(hn::BitCast(d, sum), hn::BitCast(d, anchor_)));
    }
    total.AddScaled(hn::GetLane(hn::SumOfLanes(d, units)), exponent_ - 52);
  }

 private:
  int exponent_;
  DoubleVec anchor_;
  DoubleVec sums_[kChains];
};

// Takes terms that are at most 2^top and span at most kLastSliceBits, so that nothing is rounded.
class LastSlice {
 public:
  HWY_INLINE explicit LastSlice(int top)
      : unit_exponent_(top - kLastSliceBits),
        sums_{hn::Zero(Doubles()), hn::Zero(Doubles()), hn::Zero(Doubles()), hn::Zero(Doubles())} {}

  template <typename Terms>
  HWY_INLINE void Take(size_t chain, DoubleVec loaded) {
    sums_[chain] = Terms::AddTo(loaded, sums_[chain]);
  }

  HWY_INLINE void Flush(ExactSum& total) const {
    const hn::RebindToSigned<Doubles> d;
    const DoubleVec per_unit = hn::Set(Doubles(), PowerOfTwo(-unit_exponent_));
    auto units = hn::Zero(d);
#pragma GCC unroll 4
    for (const DoubleVec& sum : sums_) {
      units = hn::Add(units, hn::ConvertTo(d, hn::Mul(sum, per_unit)));
    }
    total.AddScaled(hn::GetLane(hn::SumOfLanes(d, units)), unit_exponent_);
  }

 private:
  int unit_exponent_;
  DoubleVec sums_[kChains];
};

template <typename Terms>
HWY_NOINLINE void SumOneSlice(Terms terms, size_t count, int top, ExactSum& total) {
  LastSlice last(top);
  for (size_t i = 0; i < count; i += kStride) {
    terms.Prefetch(i);
#pragma GCC unroll 4
    for (size_t chain = 0; chain < kChains; ++chain) {
      last.Take<Terms>(chain, terms.Load(i + chain * kLanes));
    }
  }
  last.Flush(total);
}

template <typename Terms>
HWY_NOINLINE void SumTwoSlices(Terms terms, size_t count, int top, ExactSum& total) {
  Slice first(top);
  LastSlice last(top - kSliceBits);
  for (size_t i = 0; i < count; i += kStride) {
    terms.Prefetch(i);
#pragma GCC unroll 4
    for (size_t chain = 0; chain < kChains; ++chain) {
      last.Take<Remainders>(chain, first.Take<Terms>(chain, terms.Load(i + chain * kLanes)));
    }
  }
  first.Flush(total);
  last.Flush(total);
}

template <typename Terms>
HWY_NOINLINE void PeelSlice(Terms terms, size_t count, int top, ExactSum& total, double* rest) {
  Slice slice(top);
  for (size_t i = 0; i < count; i += kStride) {
    terms.Prefetch(i);
#pragma GCC unroll 4
    for (size_t chain = 0; chain < kChains; ++chain) {
      const size_t index = i + chain * kLanes;
      hn::Store(slice.Take<Terms>(chain, terms.Load(index)), Doubles(), rest + index);
    }
  }
  slice.Flush(total);
}

template <typename Terms>
HWY_NOINLINE void SumManySlices(Terms terms, size_t count, BitSpan span, ExactSum& total) {
  HWY_ALIGN double rest[kBlock];
  PeelSlice(terms, count, span.top, total, rest);
  for (span.top -= kSliceBits; span.bits() > kSliceBits + kLastSliceBits; span.top -= kSliceBits) {
    PeelSlice(Remainders{rest}, count, span.top, total, rest);
  }
  SumTwoSlices(Remainders{rest}, count, span.top, total);
}

// Adds `count` terms to `total`: a multiple of kStride, and at most kBlock. The span keeps 64 bits
// clear of either end of float64's normal exponents.
template <typename Terms>
HWY_INLINE void SumExactly(Terms terms, size_t count, BitSpan span, ExactSum& total) {
  if (span.bits() <= kLastSliceBits) {
    SumOneSlice(terms, count, span.top, total);
  } else if (span.bits() <= kSliceBits + kLastSliceBits) {
    SumTwoSlices(terms, count, span.top, total);
  } else {
    SumManySlices(terms, count, span, total);
  }
}

}  // namespace gradcoord::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
