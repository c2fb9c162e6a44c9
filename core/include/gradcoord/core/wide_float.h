#pragma once

#include <compare>
#include <cstdint>

namespace gradcoord {

using Int128 = __int128_t;
using Uint128 = __uint128_t;

// A non-negative number with 64 significant bits and an exponent far wider than float64's.
//
// It is computed with integers alone, so no floating-point mode or instruction set changes a bit.
// Every operation rounds to odd, which lets ToDouble round that result again without error.
class WideFloat {
 public:
  WideFloat() = default;

  // The magnitude of a finite `value`.
  explicit WideFloat(double value);

  // (integer + a fraction, if `inexact`) * 2^exponent. An inexact integer has at least 64 bits.
  static WideFloat FromInteger(Uint128 integer, int exponent, bool inexact = false);

  // The value is mantissa * 2^exponent; the mantissa's top bit is set unless the value is zero.
  uint64_t mantissa() const { return mantissa_; }
  int exponent() const { return exponent_; }
  bool is_zero() const { return mantissa_ == 0; }

  // The nearest float64, ties to even; infinity when too large.
  double ToDouble() const;

  WideFloat Sqrt() const;
  friend WideFloat operator+(WideFloat a, WideFloat b);
  friend WideFloat operator*(WideFloat a, WideFloat b);
  friend WideFloat operator/(WideFloat a, WideFloat b);  // `b` is not zero.
  friend std::strong_ordering operator<=>(WideFloat a, WideFloat b);
  bool operator==(const WideFloat&) const = default;

 private:
  uint64_t mantissa_ = 0;
  int exponent_ = 0;
};

// A finite float64 as (negative ? -1 : 1) * integer * 2^exponent.
struct DoubleParts {
  bool negative;
  uint64_t integer;
  int exponent;
};
DoubleParts Decompose(double value);

}  // namespace gradcoord
