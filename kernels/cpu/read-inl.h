// The vector read pass. Highway includes this once for each instruction set.
//
// Each block is scanned for its range of exponents, then summed from the first-level cache in as
// few slices as that range needs, while the blocks after it are fetched.

#if defined(GRADCOORD_KERNELS_CPU_READ_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRADCOORD_KERNELS_CPU_READ_INL_H
#undef GRADCOORD_KERNELS_CPU_READ_INL_H
#else
#define GRADCOORD_KERNELS_CPU_READ_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <type_traits>

#include "cpu/formats.h"
#include "cpu/passes.h"
#include "cpu/slices-inl.h"
#include "cpu/vectors-inl.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace gradcoord::kernels::cpu::HWY_NAMESPACE {

inline constexpr size_t kPrefetchBytes = 8192;

// Asks for the bytes that lie kPrefetchBytes past one stride. A prefetch never faults.
template <typename F>
HWY_INLINE void PrefetchStride(const std::byte* data, size_t index) {
  constexpr size_t kBytes = sizeof(typename F::Bits);
#pragma GCC unroll 4
  for (size_t offset = 0; offset < kStride * kBytes; offset += kLineBytes) {
    __builtin_prefetch(data + index * kBytes + kPrefetchBytes + offset);
  }
}

// The squares of a type narrower than float64, which float64 holds exactly.
template <typename F>
struct Squares {
  const std::byte* data;

  HWY_INLINE DoubleVec Load(size_t index) const { return LoadDoubles<F>(data, index); }
  static HWY_INLINE DoubleVec AddTo(DoubleVec x, DoubleVec sum) { return hn::MulAdd(x, x, sum); }
  HWY_INLINE void Prefetch(size_t index) const { PrefetchStride<F>(data, index); }
};

// A float64's square is the rounded product plus its error, which a fused multiply-add recovers.
template <bool kError>
struct SquareParts {
  const std::byte* data;

  HWY_INLINE DoubleVec Load(size_t index) const {
    const DoubleVec x = LoadDoubles<Float64>(data, index);
    return kError ? hn::MulSub(x, x, hn::Mul(x, x)) : hn::Mul(x, x);
  }
  static HWY_INLINE DoubleVec AddTo(DoubleVec term, DoubleVec sum) { return hn::Add(term, sum); }
  HWY_INLINE void Prefetch(size_t index) const {
    if (!kError) PrefetchStride<Float64>(data, index);
  }
};

// Magnitudes, as bit patterns.
template <typename F>
struct Range {
  typename F::Bits largest;
  typename F::Bits smallest;  // Zeros aside.
};

template <typename F>
HWY_INLINE Range<F> Scan(const std::byte* data, size_t count) {
  using Bits = typename F::Bits;
  constexpr size_t kVectors = kStride * sizeof(Bits) / sizeof(DoubleVec);
  const hn::ScalableTag<Bits> d;
  const auto mask = hn::Set(d, F::kMagnitudeMask);
  const auto one = hn::Set(d, Bits{1});
  auto largest = hn::Zero(d);
  auto below_smallest = mask;
  for (size_t i = 0; i < count; i += kStride) {
    const std::byte* address = data + i * sizeof(Bits);
    // Reduced among themselves first, so that each running value waits once a stride.
    auto high = hn::And(LoadAt(d, address), mask);
    auto low = hn::Sub(high, one);  // Zero wraps around, out of the way.
#pragma GCC unroll 4
    for (size_t vector = 1; vector < kVectors; ++vector) {
      const auto magnitude = hn::And(LoadAt(d, address + vector * sizeof(DoubleVec)), mask);
      high = hn::Max(high, magnitude);
      low = hn::Min(low, hn::Sub(magnitude, one));
    }
    largest = hn::Max(largest, high);
    below_smallest = hn::Min(below_smallest, low);
  }
  return {hn::GetLane(hn::MaxOfLanes(d, largest)),
          static_cast<Bits>(hn::GetLane(hn::MinOfLanes(d, below_smallest)) + 1)};
}

// Whether slices can sum float64 squares that span this, and faster than integers would.
HWY_INLINE bool SuitsSlices(BitSpan span) {
  return HWY_NATIVE_FMA && span.top < 950 && span.low > -950 && span.bits() < 10 * kSliceBits;
}

// Returns the bits of the largest magnitude. `count` is a multiple of kStride, at most kBlock.
template <typename F>
HWY_NOINLINE typename F::Bits ReadBlock(const std::byte* data, size_t count, ExactSum& squares) {
  const Range<F> range = Scan<F>(data, count);
  if (range.largest == 0 || range.largest >= F::kInfinity) return range.largest;
  const BitSpan span{2 * (F::Exponent(range.largest) + 1),
                     2 * (F::Exponent(range.smallest) - F::kFractionBits)};
  if constexpr (!std::is_same_v<F, Float64>) {
    SumExactly(Squares<F>{data}, count, span, squares);
  } else if (SuitsSlices(span)) {
    SumExactly(SquareParts<false>{data}, count, {span.top, span.low + 52}, squares);
    SumExactly(SquareParts<true>{data}, count, {span.top - 54, span.low}, squares);
  } else {
    PortableRead(DType::kFloat64, data, count, squares);
  }
  return range.largest;
}

template <typename F>
double ReadAs(const std::byte* data, size_t count, ExactSum& squares) {
  using Bits = typename F::Bits;
  const size_t whole = count - count % kStride;
  Bits largest = 0;
  for (size_t i = 0; i < whole; i += kBlock) {
    const size_t length = std::min(kBlock, whole - i);
    largest = std::max(largest, ReadBlock<F>(data + i * sizeof(Bits), length, squares));
  }
  if (whole < count) {
    std::byte padded[kStride * sizeof(Bits)] = {};
    std::memcpy(padded, data + whole * sizeof(Bits), (count - whole) * sizeof(Bits));
    largest = std::max(largest, ReadBlock<F>(padded, kStride, squares));
  }
  return F::Decode(largest);
}

inline double Read(DType dtype, const std::byte* data, size_t count, ExactSum& squares) {
  if (dtype == DType::kFloat16) return ReadAs<Float16>(data, count, squares);
  if (dtype == DType::kBFloat16) return ReadAs<BFloat16>(data, count, squares);
  if (dtype == DType::kFloat32) return ReadAs<Float32>(data, count, squares);
  return ReadAs<Float64>(data, count, squares);
}

}  // namespace gradcoord::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
