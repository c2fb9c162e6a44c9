#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradcoord/core/sketch.h"
#include "src/positions.h"

// The checksum and the projection by their definitions, a byte or an element at a time.
namespace gradcoord::test {

// `position` is that of the first byte.
inline uint64_t PlainChecksum(std::span<const std::byte> bytes, uint64_t position) {
  uint64_t total = 0;
  for (const std::byte byte : bytes) {
    total += (static_cast<uint64_t>(byte) << position % 4 * 8) * kernels::RowWeight(position / 64) *
             kernels::ColumnWeight(position / 4 % 16);
    ++position;
  }
  return total;
}

class PlainProjection {
 public:
  void Add(double value, uint64_t position, double weight) {
    const bool negated = (kernels::Signs(position) >> position % 64 & 1) != 0;
    const uint64_t turn = kernels::Signs(position) >> (position / 16 + 1) % 4 * 16;
    sums_[(position + turn) % 16].Add(weight * (negated ? -value : value));
    squares_.Add(weight * (value * value));
  }

  bool Matches(const sketch::Projection& projection) const {
    for (int i = 0; i < sketch::kBuckets; ++i) {
      if (!sums_[i].Matches(projection.sums[i])) return false;
    }
    return squares_.Matches(projection.squares);
  }

 private:
  struct Sum {
    void Add(double term) {
      total += term;
      magnitudes += std::abs(term);
    }

    // Any order of float64 additions passes, and float32's rounding would not.
    bool Matches(double value) const {
      if (std::isnan(total)) return std::isnan(value);
      if (std::isinf(total)) return value == total;
      return std::abs(value - total) <= 1e-11 * magnitudes;
    }

    long double total = 0;
    long double magnitudes = 0;
  };

  Sum sums_[sketch::kBuckets];
  Sum squares_;
};

}  // namespace gradcoord::test
