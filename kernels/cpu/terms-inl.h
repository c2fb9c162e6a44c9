// The vector sum of loss terms. Only instruction_sets.cc includes it, once for each instruction
// set.
//
// A block is copied to the first-level cache as float64, with zeros at the invalid positions, and
// then summed in as few slices as its range of exponents needs.

#include <hwy/highway.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cpu/passes.h"
#include "cpu/slices-inl.h"
#include "cpu/vectors-inl.h"
#include "src/formats.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace gradcoord::kernels::cpu::HWY_NAMESPACE {

// What a block's valid terms hold. The magnitudes are float64 bit patterns, of which only the
// upper halves are meaningful.
struct StagedBlock {
  uint64_t largest;
  uint64_t below_smallest;  // Zeros aside. Has its sign bit set if all are zero.
  int64_t count;
  bool negative;
};

// The run's count is a multiple of kStride.
template <typename F, bool kMasked>
HWY_NOINLINE StagedBlock Stage(TermRun run, double* staged) {
  const hn::RebindToUnsigned<Doubles> d;
  // Exponents lie in the upper halves, and more targets can order 32-bit lanes than 64-bit ones.
  auto largest = hn::Zero(Words());
  auto below_smallest = hn::Not(hn::Zero(Words()));
  auto signs = hn::Zero(d);
  auto invalid = hn::Zero(d);
  for (size_t stride = 0; stride < run.count; stride += kStride) {
    PrefetchAhead<kStride * sizeof(typename F::Bits)>(run.data + stride * sizeof(typename F::Bits));
#pragma GCC unroll 4
    for (size_t chain = 0; chain < kChains; ++chain) {
      const size_t i = stride + chain * kLanes;
      auto bits = hn::BitCast(d, LoadReals<F>(Doubles(), run.data, i));
      if constexpr (kMasked) {
        const auto bytes = hn::LoadU(hn::Rebind<uint8_t, Doubles>(), run.valid + i);
        const auto flags = hn::PromoteTo(d, hn::PromoteTo(hn::Rebind<uint32_t, Doubles>(), bytes));
        const auto unset = hn::VecFromMask(d, hn::Eq(flags, hn::Zero(d)));
        bits = hn::AndNot(unset, bits);
        invalid = hn::Sub(invalid, unset);
      }
      hn::Store(hn::BitCast(Doubles(), bits), Doubles(), staged + i);
      const auto magnitude = hn::And(bits, hn::Set(d, Float64::kMagnitudeMask));
      const auto below = hn::Sub(magnitude, hn::Set(d, 1));  // Only zero wraps around.
      largest = hn::Max(largest, hn::BitCast(Words(), magnitude));
      below_smallest = hn::Min(below_smallest, hn::BitCast(Words(), below));
      signs = hn::Or(signs, hn::AndNot(below, bits));  // So -0 sets no sign.
    }
  }
  return {hn::GetLane(hn::MaxOfLanes(d, hn::BitCast(d, largest))),
          hn::GetLane(hn::MinOfLanes(d, hn::BitCast(d, below_smallest))),
          static_cast<int64_t>(run.count - hn::GetLane(hn::SumOfLanes(d, invalid))),
          hn::GetLane(hn::MaxOfLanes(d, signs)) > Float64::kMagnitudeMask};
}

template <typename F>
void SumBlock(const TermRun& run, TermTotals& totals) {
  HWY_ALIGN double staged[kBlock];
  const StagedBlock block =
      run.valid == nullptr ? Stage<F, false>(run, staged) : Stage<F, true>(run, staged);
  if (block.below_smallest <= Float64::kMagnitudeMask) {
    const BitSpan span{Float64::Exponent(block.largest) + 1,
                       Float64::Exponent(block.below_smallest) - F::kFractionBits};
    // NaN and infinity have the top exponent, so they leave here too.
    if (!span.FitsSlices()) return PortableTerms(run, totals);
    Remainders terms{staged};
    SumExactly(terms, run.count, span, totals.sum.finite, staged);
  }
  totals.count += block.count;
  totals.negative |= block.negative;
}

inline void Sum(const TermRun& run, TermTotals& totals) {
  const size_t whole = run.count - run.count % kStride;
  for (size_t begin = 0; begin < whole; begin += kBlock) {
    const TermRun block = run.Part(begin, std::min(kBlock, whole - begin));
    if (run.dtype == DType::kFloat32) {
      SumBlock<Float32>(block, totals);
    } else {
      SumBlock<Float64>(block, totals);
    }
  }
  PortableTerms(run.Part(whole, run.count - whole), totals);
}

}  // namespace gradcoord::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
