// The vector loops of the checksum and of a projection. Only instruction_sets.cc includes it, once
// for each instruction set.

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/passes.h"
#include "cpu/vectors-inl.h"
#include "src/formats.h"
#include "src/positions.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace gradcoord::kernels::cpu::HWY_NAMESPACE {

inline void AddRows(const std::byte* data, size_t rows, uint32_t first_row, ColumnSums& sums) {
  using Pairs = hn::ScalableTag<uint64_t>;
  constexpr size_t kVectors = kColumns / 2 / kLanes;  // In a row.
  hn::Vec<Pairs> totals[2 * kVectors];
#pragma GCC unroll 8
  for (size_t i = 0; i < 2 * kVectors; ++i) totals[i] = hn::LoadU(Pairs(), &sums[i * kLanes]);
  // Weights are hashed a vector at a time, and then cost the loop only a load.
  constexpr uint32_t kBatch = 32;
  uint32_t weights[kBatch];
  for (size_t begin = 0; begin < rows; begin += kBatch, first_row += kBatch) {
    for (uint32_t row = 0; row < kBatch; ++row) weights[row] = RowWeight(first_row + row);
    const size_t count = std::min<size_t>(rows - begin, kBatch);
#pragma GCC unroll 2
    for (size_t row = 0; row < count; ++row, data += kRowBytes) {
      const auto weight = hn::Set(Words(), weights[row]);
#pragma GCC unroll 4
      for (size_t i = 0; i < kVectors; ++i) {
        const auto pairs = LoadAt(Pairs(), data + i * kLanes * sizeof(uint64_t));
        const auto odd = hn::BitCast(Words(), hn::ShiftRight<32>(pairs));
        totals[i] = hn::Add(totals[i], hn::MulEven(hn::BitCast(Words(), pairs), weight));
        totals[kVectors + i] = hn::Add(totals[kVectors + i], hn::MulEven(odd, weight));
      }
    }
  }
#pragma GCC unroll 8
  for (size_t i = 0; i < 2 * kVectors; ++i) hn::StoreU(totals[i], Pairs(), &sums[i * kLanes]);
}

// For each pattern of bits, a vector with -1 where they are set and 1 elsewhere.
alignas(kLineBytes) inline constexpr auto kSignVectors = [] {
  std::array<double, kLanes << kLanes> signs{};
  for (size_t i = 0; i < signs.size(); ++i) signs[i] = (i / kLanes >> i % kLanes & 1) != 0 ? -1 : 1;
  return signs;
}();

template <typename F>
void ProjectAs(const std::byte* start, size_t groups, uint64_t first, sketch::Projection& total) {
  constexpr size_t kGroupBytes = kSignGroup * sizeof(typename F::Bits);
  constexpr size_t kBuckets = sketch::kBuckets;
  constexpr size_t kChains = 4;
  // A row for the runs that start at each bucket, and one more that is only loaded.
  HWY_ALIGN double by_start[(kBuckets + 1) * kBuckets] = {};
  DoubleVec squares[kChains];
#pragma GCC unroll 4
  for (DoubleVec& chain : squares) chain = hn::Zero(Doubles());
  constexpr size_t kPageGroups = 4096 / kGroupBytes;
  for (size_t group = 0; group < groups; ++group) {
    const std::byte* data = start + group * kGroupBytes;
    PrefetchAhead<kGroupBytes>(data);
    if (group % kPageGroups == 0 && groups - group > 8 * kPageGroups) PrefetchPages(data, 1);
    const uint64_t bits = Signs(first + group * kSignGroup);
#pragma GCC unroll 32
    for (size_t i = 0; i < kSignGroup / kLanes; ++i) {
      const DoubleVec x = LoadReals<F>(Doubles(), data, i * kLanes);
      const size_t pattern = (bits >> i * kLanes) % (size_t{1} << kLanes);
      const DoubleVec signs = hn::Load(Doubles(), &kSignVectors[pattern * kLanes]);
      const size_t offset = i * kLanes % kBuckets;
      double* sums = &by_start[BucketOf(i * kLanes - offset, bits) * kBuckets + offset];
      hn::Store(hn::MulAdd(x, signs, hn::Load(Doubles(), sums)), Doubles(), sums);
      squares[i % kChains] = hn::MulAdd(x, x, squares[i % kChains]);
    }
  }
  // Each row is rotated by its start. The buckets before that take the row's end.
  for (size_t bucket = 0; bucket < kBuckets; bucket += kLanes) {
    DoubleVec sums = hn::LoadU(Doubles(), &total.sums[bucket]);
#pragma GCC unroll 16
    for (size_t row = 0; row < kBuckets; ++row) {
      const double* rotated = &by_start[row * kBuckets + bucket - row];
      const auto wraps = hn::FirstN(Doubles(), row - std::min(row, bucket));
      sums = hn::Add(sums, hn::IfThenElse(wraps, hn::LoadU(Doubles(), rotated + kBuckets),
                                          hn::LoadU(Doubles(), rotated)));
    }
    hn::StoreU(sums, Doubles(), &total.sums[bucket]);
  }
  const DoubleVec all = hn::Add(hn::Add(squares[0], squares[1]), hn::Add(squares[2], squares[3]));
  total.squares += hn::GetLane(hn::SumOfLanes(Doubles(), all));
}

inline void Project(DType dtype, const std::byte* data, size_t groups, uint64_t first,
                    sketch::Projection& total) {
  if (dtype == DType::kFloat16 && !kConvertsFloat16) {
    return PortableProject(dtype, data, groups, first, total);
  }
  WithFormat(dtype, [&]<typename F>(F) { ProjectAs<F>(data, groups, first, total); });
}

}  // namespace gradcoord::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
