#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "src/positions.h"

namespace gradcoord::kernels::cpu {

// Adds each word of `rows` whole rows, times its row's weight, to its column's sum. The even
// columns' sums come first, and then the odd ones'.
using ColumnSums = std::array<uint64_t, kColumns>;
using RowPass = void(const std::byte* data, size_t rows, uint32_t first_row, ColumnSums& sums);

// Takes the checksum of a run of bytes on the heels of the read pass, while they are in the cache.
class Checksummer {
 public:
  // `position` is that of the first byte in the whole tensor.
  Checksummer(RowPass* pass, const std::byte* data, size_t bytes, uint64_t position)
      : pass_(pass), next_(data), end_(data + bytes), row_(position / kRowBytes) {
    const size_t offset = position % kRowBytes;
    if (offset != 0) AddPartOfRow(offset, std::min(bytes, kRowBytes - offset));
  }

  // Takes the whole rows that lie before `address`.
  void Reach(const std::byte* address) {
    const ptrdiff_t rows = (address - next_) / ptrdiff_t{kRowBytes};
    if (rows <= 0) return;
    pass_(next_, rows, row_, sums_);
    next_ += rows * kRowBytes;
    row_ += rows;
  }

  // Takes the rest, and returns the checksum.
  uint64_t Finish() {
    Reach(end_);
    if (next_ < end_) AddPartOfRow(0, end_ - next_);
    uint64_t total = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < kColumns / 2; ++i) {
      total += sums_[i] * ColumnWeight(2 * i) + sums_[kColumns / 2 + i] * ColumnWeight(2 * i + 1);
    }
    return total;
  }

 private:
  void AddPartOfRow(size_t offset, size_t bytes) {
    std::byte padded[kRowBytes] = {};
    std::memcpy(padded + offset, next_, bytes);
    pass_(padded, 1, row_++, sums_);
    next_ += bytes;
  }

  RowPass* pass_;
  const std::byte* next_;
  const std::byte* end_;
  uint32_t row_;
  ColumnSums sums_{};
};

}  // namespace gradcoord::kernels::cpu
