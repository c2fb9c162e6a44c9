#pragma once

namespace gradcoord {

// What the write pass multiplies by: mantissa * 2^exponent. The exponent is kept apart because the
// factor can lie outside float64 while the products do not.
struct Factor {
  double mantissa = 1;  // In [1, 2), or 0 with an exponent of 0.
  int exponent = 0;     // Within +-kMaxExponent.

  // Past this, every finite non-zero float64 scales to zero or to infinity.
  static constexpr int kMaxExponent = 2200;

  bool operator==(const Factor&) const = default;
  bool is_one() const { return *this == Factor{}; }
};

}  // namespace gradcoord
