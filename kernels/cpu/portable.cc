#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>

#include "cpu/passes.h"
#include "src/elements.h"
#include "src/formats.h"
#include "src/positions.h"

namespace gradcoord::kernels::cpu {
namespace {

// Sums squared significands as integers, in one bin for each exponent.
template <typename F>
double ReadBinned(const std::byte* data, size_t count, ExactSum& squares, Checksummer* checksum) {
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
    if (checksum != nullptr) checksum->Reach(data + end * sizeof(Bits));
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

template <typename Source, typename Target>
void Write(const AddTask& task, Factor factor) {
  const auto* source = static_cast<const std::byte*>(task.source.data);
  auto* target = static_cast<std::byte*>(task.target.data);
  const Scaler<Source, Target> scaler(factor);
  const bool adds = !task.overwrite;
  for (size_t i = 0, count = task.source.size; i < count; ++i) {
    const auto bits = Source::Load(source, i);
    Target::Store(factor.is_one() ? AddElement<Source, Target>(bits, Target::Load(target, i), adds)
                                  : scaler.Scale(bits),
                  target, i);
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

template <typename F>
void Project(const std::byte* data, size_t groups, uint64_t first, sketch::Projection& total) {
  sketch::Projection local = total;  // A copy cannot alias the data.
  for (size_t begin = 0; begin < groups * kSignGroup; begin += kSignGroup) {
    const uint64_t signs = Signs(first + begin);
    for (size_t i = 0; i < kSignGroup; ++i) {
      const double value = F::Decode(F::Load(data, begin + i));
      local.sums[BucketOf(i, signs)] += Float64::Decode(Float64::Encode(value) ^ signs >> i << 63);
      local.squares += value * value;
    }
  }
  total = local;
}

}  // namespace

double PortableRead(DType dtype, const std::byte* data, size_t count, ExactSum& squares,
                    Checksummer* checksum) {
  return WithFormat(dtype,
                    [&]<typename F>(F) { return ReadBinned<F>(data, count, squares, checksum); });
}

void PortableWrite(const AddTask& task, Factor factor) {
  WithFormats(task.source.dtype, task.target.dtype,
              [&]<typename From, typename To>(From, To) { Write<From, To>(task, factor); });
}

void PortableTerms(const TermRun& run, TermTotals& totals) {
  if (run.dtype == DType::kFloat32) return SumTerms<Float32>(run, totals);
  return SumTerms<Float64>(run, totals);
}

void PortableRows(const std::byte* data, size_t rows, uint32_t first_row, ColumnSums& sums) {
  for (size_t row = 0; row < rows; ++row, data += kRowBytes) {
    const uint64_t weight = RowWeight(first_row + row);
    for (size_t i = 0; i < kColumns / 2; ++i) {
      sums[i] += Float32::Load(data, 2 * i) * weight;
      sums[kColumns / 2 + i] += Float32::Load(data, 2 * i + 1) * weight;
    }
  }
}

void PortableProject(DType dtype, const std::byte* data, size_t groups, uint64_t first,
                     sketch::Projection& total) {
  WithFormat(dtype, [&]<typename F>(F) { Project<F>(data, groups, first, total); });
}

}  // namespace gradcoord::kernels::cpu
