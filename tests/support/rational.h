#pragma once

#include <gmpxx.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "gradcoord/core/exact_sum.h"
#include "gradcoord/core/factor.h"
#include "gradcoord/core/wide_float.h"

// Exact references, in GMP's rationals. Link PkgConfig::GMP. Rational(x) is exact for a finite x.
namespace gradcoord::test {

using Rational = mpq_class;

// value * 2^exponent.
inline Rational Scaled(const Rational& value, int64_t exponent) {
  if (exponent >= 0) return value << static_cast<mp_bitcnt_t>(exponent);
  return value >> static_cast<mp_bitcnt_t>(-exponent);
}

inline Rational ToRational(const ExactSum& sum) {
  const ExactSum::Digits digits = sum.ToDigits();
  mpz_class integer;
  mpz_import(integer.get_mpz_t(), digits.limbs().size(), -1, sizeof(uint64_t), 0, 0,
             digits.limbs().data());
  if (digits.negative()) integer = -integer;
  return Scaled(integer, ExactSum::kLowestExponent + 64 * digits.first_limb());
}

inline Rational ToRational(WideFloat value) { return Scaled(value.mantissa(), value.exponent()); }

inline Rational ToRational(Factor factor) { return Scaled(factor.mantissa, factor.exponent); }

// The e with 2^e <= |value| < 2^(e+1). `value` is not zero.
inline int64_t FloorLog2(const Rational& value) {
  const auto estimate = static_cast<int64_t>(mpz_sizeinbase(value.get_num_mpz_t(), 2)) -
                        static_cast<int64_t>(mpz_sizeinbase(value.get_den_mpz_t(), 2));
  return abs(value) < Scaled(1, estimate) ? estimate - 1 : estimate;
}

// A binary floating-point type; float64 by default.
struct Precision {
  int fraction_bits = 52;
  int max_exponent = 1023;
};

// The spacing of the type's values around `value`.
inline Rational Ulp(const Rational& value, Precision precision = {}) {
  const int64_t lowest = 1 - precision.max_exponent;
  return Scaled(
      1, (value == 0 ? lowest : std::max(FloorLog2(value), lowest)) - precision.fraction_bits);
}

// The type's nearest value, ties to even; infinity when too large.
inline double Nearest(const Rational& value, Precision precision = {}) {
  const Rational ulp = Ulp(value, precision);
  const Rational half_up = abs(value) / ulp + Rational(1, 2);
  mpz_class units = half_up.get_num() / half_up.get_den();
  if (half_up.get_den() == 1 && units % 2 != 0) --units;
  const Rational rounded = units * ulp;
  const bool overflows = rounded >= Scaled(1, precision.max_exponent + 1);
  const double magnitude = overflows ? std::numeric_limits<double>::infinity() : rounded.get_d();
  return value < 0 ? -magnitude : magnitude;
}

// The square root, too small by less than 2^-256 of itself.
inline Rational Sqrt(const Rational& value) {
  const mpz_class root = sqrt(mpz_class(value.get_num() * value.get_den() << 512));
  return Scaled(Rational(root) / value.get_den(), -256);
}

// Whether `actual` is within `ulps` of `exact`. Infinity stands for all that is too large.
inline testing::AssertionResult WithinUlps(double actual, const Rational& exact, double ulps,
                                           Precision precision = {}) {
  if (!std::isnan(actual)) {
    const Rational limit = Scaled(1, precision.max_exponent + 1);
    Rational value = std::isinf(actual) ? limit : Rational(actual);
    if (actual == -std::numeric_limits<double>::infinity()) value = -value;
    const Rational wanted = std::clamp<Rational>(exact, -limit, limit);
    if (abs(value - wanted) <= Ulp(wanted, precision) * ulps) return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << actual << " is not within " << ulps << " ulp of " << Nearest(exact);
}

}  // namespace gradcoord::test
