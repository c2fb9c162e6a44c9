// The vector read pass. Only instruction_sets.cc includes it, once for each instruction set.
//
// A block is summed from the first-level cache, in as few slices as its range of exponents needs.
// The same loop finds the next block's range, so memory is read at an even pace.

#include <hwy/highway.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/passes.h"
#include "cpu/slices-inl.h"
#include "cpu/vectors-inl.h"
#include "gradcoord/core/exact_sum.h"
#include "src/formats.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace gradcoord::kernels::cpu::HWY_NAMESPACE {

// Magnitudes, as bit patterns.
template <typename F>
struct Range {
  typename F::Bits largest;
  typename F::Bits smallest;  // Zeros aside.

  BitSpan OfSquares() const {
    return {2 * (F::Exponent(largest) + 1), 2 * (F::Exponent(smallest) - F::kFractionBits)};
  }
};

// Finds the range of a block, a stride at a time.
template <typename F>
class Scanner {
 public:
  HWY_INLINE explicit Scanner(const std::byte* data) : data_(data) {}

  HWY_INLINE void Advance(size_t index) {
    constexpr size_t kBytes = kStride * sizeof(Bits);
    const std::byte* address = data_ + index * sizeof(Bits);
    // Reduced among themselves first, so that each running value waits once a stride.
    const Vec mask = hn::Set(D(), F::kMagnitudeMask);
    const Vec one = hn::Set(D(), Bits{1});
    Vec high = hn::And(LoadAt(D(), address), mask);
    Vec low = hn::Sub(high, one);  // Zero wraps around, out of the way.
#pragma GCC unroll 4
    for (size_t offset = sizeof(Vec); offset < kBytes; offset += sizeof(Vec)) {
      const Vec magnitude = hn::And(LoadAt(D(), address + offset), mask);
      high = hn::Max(high, magnitude);
      low = hn::Min(low, hn::Sub(magnitude, one));
    }
    largest_ = hn::Max(largest_, high);
    below_smallest_ = hn::Min(below_smallest_, low);
  }

  HWY_INLINE Range<F> range() const {
    return {hn::GetLane(hn::MaxOfLanes(D(), largest_)),
            static_cast<Bits>(hn::GetLane(hn::MinOfLanes(D(), below_smallest_)) + 1)};
  }

 private:
  using Bits = typename F::Bits;
  using D = hn::ScalableTag<Bits>;
  using Vec = hn::Vec<D>;

  const std::byte* data_;
  Vec largest_ = hn::Zero(D());
  Vec below_smallest_ = hn::Set(D(), F::kMagnitudeMask);
};

template <typename F>
HWY_INLINE Range<F> Scan(const std::byte* data, size_t count) {
  Scanner<F> scanner(data);
  for (size_t i = 0; i < count; i += kStride) {
    PrefetchAhead<kStride * sizeof(typename F::Bits)>(data + i * sizeof(typename F::Bits));
    scanner.Advance(i);
  }
  return scanner.range();
}

// Called once a stride, asks for part `kPart` of the block after this one. float64 takes two loops
// over a block, and memory would be idle during one if the other asked for all.
template <typename F, size_t kPart, size_t kParts>
HWY_INLINE void PrefetchNextBlock(const std::byte* block, size_t index) {
  constexpr size_t kBytes = sizeof(typename F::Bits) / kParts;
  PrefetchAhead<kStride * kBytes>(block + ((kParts + kPart) * kBlock + index) * kBytes);
}

// A block's squares. They are exact in float64 for the narrower types, and rounded for float64.
template <typename F>
struct Squares {
  static constexpr bool kRounded = std::is_same_v<F, Float64>;

  const std::byte* data;
  Scanner<F> next;

  HWY_INLINE DoubleVec Load(size_t index, size_t chain) const {
    if constexpr (std::is_same_v<F, BFloat16>) {
      // Order does not matter, so two chains share a load of words and take a half of each.
      const hn::Rebind<uint32_t, Doubles> d;
      const auto pairs = LoadAt(d, data + 2 * (index + chain / 2 * 2 * kLanes));
      const auto half =
          chain % 2 == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(d, 0xffff0000));
      return hn::PromoteTo(Doubles(), hn::BitCast(hn::Rebind<float, Doubles>(), half));
    } else {
      const DoubleVec x = LoadReals<F>(Doubles(), data, index + chain * kLanes);
      return kRounded ? hn::Mul(x, x) : x;
    }
  }
  static HWY_INLINE DoubleVec AddTo(DoubleVec loaded, DoubleVec sum) {
    return kRounded ? hn::Add(loaded, sum) : hn::MulAdd(loaded, loaded, sum);
  }
  HWY_INLINE void Advance(size_t index) {
    PrefetchNextBlock<F, kRounded ? 1 : 0, kRounded ? 2 : 1>(data, index);
    next.Advance(index);
  }
};

// What rounding took from float64 squares, which a fused multiply-add recovers.
struct SquareErrors {
  const std::byte* data;

  HWY_INLINE DoubleVec Load(size_t index, size_t chain) const {
    const DoubleVec x = LoadReals<Float64>(Doubles(), data, index + chain * kLanes);
    return hn::MulSub(x, x, hn::Mul(x, x));
  }
  static HWY_INLINE DoubleVec AddTo(DoubleVec term, DoubleVec sum) { return hn::Add(term, sum); }
  HWY_INLINE void Advance(size_t index) { PrefetchNextBlock<Float64, 0, 2>(data, index); }
};

// Whether slices can sum float64 squares that span this, and faster than integers would.
HWY_INLINE bool SuitsSlices(BitSpan span) {
  return HWY_NATIVE_FMA && span.FitsSlices() && span.bits() < 10 * kSliceBits;
}

// Returns the largest magnitude. `count` is a multiple of kStride.
template <typename F>
HWY_NOINLINE double ReadStrides(const std::byte* data, size_t count, ExactSum& total,
                                Checksummer* checksum) {
  using Bits = typename F::Bits;
  constexpr size_t kIntegerRun = size_t{1} << 15;  // Long enough to pay for emptying the bins.
  HWY_ALIGN double scratch[kBlock];
  Bits largest = 0;
  double largest_by_integers = 0;
  Range<F> range{};
  bool scanned = false;
  for (size_t length = 0; count > 0; count -= length, data += length * sizeof(Bits)) {
    length = std::min(count, kBlock);
    if (count > kBlock) PrefetchPages(data, kBlock * sizeof(Bits));
    if (!std::exchange(scanned, false)) range = Scan<F>(data, length);
    if (checksum != nullptr) checksum->Reach(data + length * sizeof(Bits));
    largest = std::max(largest, range.largest);
    if (range.largest == 0 || largest >= F::kInfinity) continue;

    BitSpan span = range.OfSquares();
    if constexpr (Squares<F>::kRounded) {
      if (!SuitsSlices(span)) {
        length = std::min(count, kIntegerRun);
        largest_by_integers = Maximum(largest_by_integers,
                                      PortableRead(DType::kFloat64, data, length, total, checksum));
        continue;
      }
      SquareErrors errors{data};
      SumExactly(errors, length, {span.top - 54, span.low}, total, scratch);
      span.low += 52;
    }
    // With no whole block ahead, the scanner is given this one again and ignored.
    scanned = count >= 2 * kBlock;
    Squares<F> squares{data, Scanner<F>(scanned ? data + kBlock * sizeof(Bits) : data)};
    SumExactly(squares, length, span, total, scratch);
    if (scanned) range = squares.next.range();
  }
  return Squares<F>::kRounded ? Maximum(F::Decode(largest), largest_by_integers)
                              : F::Decode(largest);
}

template <typename F>
double ReadAs(const std::byte* data, size_t count, ExactSum& squares, Checksummer* checksum) {
  constexpr size_t kBytes = sizeof(typename F::Bits);
  const size_t whole = count - count % kStride;
  const double largest = ReadStrides<F>(data, whole, squares, checksum);
  if (whole == count) return largest;
  std::byte padded[kStride * kBytes] = {};
  std::memcpy(padded, data + whole * kBytes, (count - whole) * kBytes);
  return Maximum(largest, ReadStrides<F>(padded, kStride, squares, nullptr));
}

inline double Read(DType dtype, const std::byte* data, size_t count, ExactSum& squares,
                   Checksummer* checksum) {
  return WithFormat(dtype,
                    [&]<typename F>(F) { return ReadAs<F>(data, count, squares, checksum); });
}

}  // namespace gradcoord::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
