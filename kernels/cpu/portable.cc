#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "cpu/formats.h"
#include "cpu/passes.h"

namespace gradcoord::kernels::cpu {
namespace {

// Sums squared significands as integers, in one bin for each exponent.
template <typename F>
double ReadBinned(const std::byte* data, size_t count, ExactSum& squares) {
  using Bits = typename F::Bits;
  using Bin = std::conditional_t<sizeof(Bits) == 8, Uint128, uint64_t>;
  constexpr size_t kBatch = size_t{1} << 16;  // A bin has at least 16 bits more than a square.
  constexpr Bits kOne = Bits{1} << F::kFractionBits;

  Bits largest = 0;
  for (size_t begin = 0; begin < count; begin += kBatch) {
    const size_t end = std::min(count, begin + kBatch);
    Bits smallest = F::kMagnitudeMask;
    for (size_t i = begin; i < end; ++i) {
      const Bits magnitude = F::Load(data, i) & F::kMagnitudeMask;
      largest = std::max(largest, magnitude);
      smallest = std::min(smallest, magnitude);
    }
    if (largest >= F::kInfinity) continue;

    const size_t first_bin = smallest >> F::kFractionBits;
    const size_t last_bin = largest >> F::kFractionBits;
    std::array<Bin, (F::kInfinity >> F::kFractionBits)> bins;
    std::fill(bins.begin() + first_bin, bins.begin() + last_bin + 1, 0);
    for (size_t i = begin; i < end; ++i) {
      const Bits magnitude = F::Load(data, i) & F::kMagnitudeMask;
      const uint64_t significand = (magnitude & (kOne - 1)) | (magnitude >= kOne ? kOne : 0);
      bins[magnitude >> F::kFractionBits] += Bin{significand} * significand;
    }
    for (size_t bin = first_bin; bin <= last_bin; ++bin) {
      if (bins[bin] == 0) continue;
      const int exponent = F::Exponent(static_cast<Bits>(bin << F::kFractionBits));
      squares.AddScaled(bins[bin], 2 * (exponent - F::kFractionBits));
    }
  }
  return F::Decode(largest);
}

double MantissaFor(Factor factor, DType target) {
  return ElementBytes(target) == 2 ? static_cast<float>(factor.mantissa) : factor.mantissa;
}

template <typename Source, typename Target>
void Write(const WriteRun& run, Factor factor) {
  const double multiplier = Multiplier(factor, run.target_type);
  const double mantissa = MantissaFor(factor, run.target_type);
  for (size_t i = 0; i < run.count; ++i) {
    double value = Source::Decode(Source::Load(run.source, i));
    if (multiplier != 0) {
      value *= multiplier;
    } else {
      // With the exponents set aside, nothing overflows or underflows before the result does.
      int exponent = 0;
      const double fraction = std::frexp(value, &exponent);
      value = std::ldexp(fraction * mantissa, exponent + factor.exponent);
    }
    Target::Store(Target::Encode(value), run.target, i);
  }
}

template <typename Source, typename Target>
void Add(WriteRun run, bool overwrite) {
  for (size_t i = 0; i < run.count; ++i) {
    double value = Source::Decode(Source::Load(run.source, i));
    if (!overwrite) value += Target::Decode(Target::Load(run.target, i));
    Target::Store(Target::Encode(value), run.target, i);
  }
}

template <typename F>
void SumTerms(TermRun run, TermTotals& totals) {
  for (size_t i = 0; i < run.count; ++i) {
    if (run.valid != nullptr && run.valid[i] == 0) continue;
    const double value = F::Decode(F::Load(run.data, i));
    totals.sum.Add(value);
    ++totals.count;
    totals.negative |= value < 0;
  }
}

}  // namespace

double PortableRead(DType dtype, const std::byte* data, size_t count, ExactSum& squares) {
  return WithFormat(dtype, [&]<typename F>(F) { return ReadBinned<F>(data, count, squares); });
}

void PortableWrite(const WriteRun& run, Factor factor) {
  WithFormat(run.source_type, [&]<typename Source>(Source) {
    if (run.target_type == DType::kFloat32) return Write<Source, Float32>(run, factor);
    if (run.target_type == DType::kFloat64) return Write<Source, Float64>(run, factor);
    return Write<Source, Source>(run, factor);
  });
}

void PortableAdd(const WriteRun& run, bool overwrite) {
  WithFormat(run.source_type, [&]<typename Source>(Source) {
    if (run.target_type == DType::kFloat32) return Add<Source, Float32>(run, overwrite);
    return Add<Source, Float64>(run, overwrite);
  });
}

void PortableTerms(const TermRun& run, TermTotals& totals) {
  if (run.dtype == DType::kFloat32) return SumTerms<Float32>(run, totals);
  return SumTerms<Float64>(run, totals);
}

double Multiplier(Factor factor, DType target) {
  const int bias = ElementBytes(target) == 2 ? Float32::kBias : Float64::kBias;
  // The top exponent is left out because a mantissa can round up to 2.
  if (std::abs(factor.exponent) >= bias) return 0;
  return MantissaFor(factor, target) * PowerOfTwo(factor.exponent);
}

}  // namespace gradcoord::kernels::cpu
