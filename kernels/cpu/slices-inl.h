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
#include <type_traits>

#include "cpu/vectors-inl.h"
#include "gradcoord/core/exact_sum.h"
#include "src/formats.h"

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
  // Anchors need 64 bits clear of either end of float64's normal exponents.
  bool FitsSlices() const { return top < 950 && low > -950; }
};

// A source of terms has Load(index, chain), AddTo(loaded, sum) with a single rounding, and
// Advance(index), which is called once a stride. This one is what earlier slices left over.
struct Remainders {
  const double* values;

  HWY_INLINE DoubleVec Load(size_t index, size_t chain) const {
    return hn::Load(Doubles(), values + index + chain * kLanes);
  }
  static HWY_INLINE DoubleVec AddTo(DoubleVec term, DoubleVec sum) { return hn::Add(term, sum); }
  HWY_INLINE void Advance(size_t /*index*/) {}
};

using Integers = hn::RebindToSigned<Doubles>;

// The start of an accumulator that counts multiples of 2^unit, up to 2^51 of either sign.
HWY_INLINE DoubleVec Anchor(int unit) { return hn::Set(Doubles(), 1.5 * PowerOfTwo(unit + 52)); }

HWY_INLINE hn::Vec<Integers> UnitsPast(DoubleVec anchor, DoubleVec sum) {
  return hn::Sub(hn::BitCast(Integers(), sum), hn::BitCast(Integers(), anchor));
}

// Takes the top kSliceBits bits of terms that are at most 2^top.
class Slice {
 public:
  HWY_INLINE explicit Slice(int top)
      : unit_(top - kSliceBits + 1),  // What rounding leaves is at most half a unit.
        sums_{Anchor(unit_), Anchor(unit_), Anchor(unit_), Anchor(unit_)} {}

  // Returns the remainder.
  template <typename Terms>
  HWY_INLINE DoubleVec Take(size_t chain, DoubleVec loaded) {
    const DoubleVec before = sums_[chain];
    sums_[chain] = Terms::AddTo(loaded, before);
    return Terms::AddTo(loaded, hn::Sub(before, sums_[chain]));
  }

  HWY_INLINE int64_t Units() const {
    auto units = hn::Zero(Integers());
#pragma GCC unroll 4
    for (const DoubleVec& sum : sums_) units = hn::Add(units, UnitsPast(Anchor(unit_), sum));
    return hn::GetLane(hn::SumOfLanes(Integers(), units));
  }

  int unit() const { return unit_; }

 private:
  int unit_;
  DoubleVec sums_[kChains];
};

// Takes terms that are at most 2^top and span at most kLastSliceBits, so that nothing is rounded.
class LastSlice {
 public:
  HWY_INLINE explicit LastSlice(int top)
      : unit_(top - kLastSliceBits),
        sums_{hn::Zero(Doubles()), hn::Zero(Doubles()), hn::Zero(Doubles()), hn::Zero(Doubles())} {}

  template <typename Terms>
  HWY_INLINE void Take(size_t chain, DoubleVec loaded) {
    sums_[chain] = Terms::AddTo(loaded, sums_[chain]);
  }

  // A sum has two bits more than an anchor can count, and few targets convert to 64-bit integers.
  HWY_INLINE int64_t Units() const {
    const DoubleVec coarse = Anchor(unit_ + 2);
    auto fours = hn::Zero(Integers());
    DoubleVec rest = Anchor(unit_);
#pragma GCC unroll 4
    for (const DoubleVec& sum : sums_) {
      const DoubleVec rounded = hn::Add(sum, coarse);
      fours = hn::Add(fours, UnitsPast(coarse, rounded));
      rest = hn::Add(rest, hn::Add(sum, hn::Sub(coarse, rounded)));
    }
    const auto units = hn::Add(hn::ShiftLeft<2>(fours), UnitsPast(Anchor(unit_), rest));
    return hn::GetLane(hn::SumOfLanes(Integers(), units));
  }

  int unit() const { return unit_; }

 private:
  int unit_;
  DoubleVec sums_[kChains];
};

// Sums terms that are at most 2^top and fit in kSlices slices, from 1 to 3. With kPeels they need
// not fit, and what the last slice would have taken is stored in `remainders`.
template <int kSlices, bool kPeels = false, typename Terms>
HWY_NOINLINE void SumSlices(Terms& source, size_t count, int top, ExactSum& total,
                            double* remainders = nullptr) {
  Terms terms = source;  // A copy can stay in registers.
  Slice first(top);
  Slice second(kSlices == 3 ? top - kSliceBits : top);
  LastSlice last(top - (kSlices - 1) * kSliceBits);
  for (size_t i = 0; i < count; i += kStride) {
    terms.Advance(i);
#pragma GCC unroll 4
    for (size_t chain = 0; chain < kChains; ++chain) {
      DoubleVec rest = terms.Load(i, chain);
      if (kSlices >= 2) rest = first.Take<Terms>(chain, rest);
      if (kSlices == 3) rest = second.Take<Remainders>(chain, rest);
      if (kPeels) {
        hn::Store(rest, Doubles(), remainders + i + chain * kLanes);
      } else {
        last.Take<std::conditional_t<kSlices == 1, Terms, Remainders>>(chain, rest);
      }
    }
  }
  source = terms;
  // Each slice's count has 59 bits at most, so two of them share one addition.
  if (kPeels) {
    return total.AddScaled((Int128{first.Units()} << kSliceBits) + second.Units(), second.unit());
  }
  Int128 units = last.Units();
  if (kSlices >= 2) {
    const Slice& above = kSlices == 3 ? second : first;
    units += Int128{above.Units()} << (above.unit() - last.unit());
  }
  if (kSlices == 3) total.AddScaled(first.Units(), first.unit());
  total.AddScaled(units, last.unit());
}

// Adds `count` terms to `total`: a multiple of kStride, and at most kBlock. The span fits slices.
// `scratch` is an aligned block, which may be the one that holds the terms.
template <typename Terms>
void SumExactly(Terms& terms, size_t count, BitSpan span, ExactSum& total, double* scratch) {
  const int beyond_last = span.bits() - kLastSliceBits;
  if (beyond_last <= 0) return SumSlices<1>(terms, count, span.top, total);
  if (beyond_last <= kSliceBits) return SumSlices<2>(terms, count, span.top, total);
  if (beyond_last <= 2 * kSliceBits) return SumSlices<3>(terms, count, span.top, total);
  SumSlices<3, true>(terms, count, span.top, total, scratch);
  Remainders rest{scratch};
  SumExactly(rest, count, {span.top - 2 * kSliceBits, span.low}, total, scratch);
}

}  // namespace gradcoord::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
