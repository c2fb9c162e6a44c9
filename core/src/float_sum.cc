#include "gradcoord/core/float_sum.h"

#include <bit>
#include <cmath>
#include <limits>

namespace gradcoord {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Orders values by their bits, because a caller's flush-to-zero mode makes subnormals equal.
int64_t Rank(double value) {
  const auto bits = std::bit_cast<int64_t>(value);
  return bits < 0 ? bits ^ std::numeric_limits<int64_t>::max() : bits;
}

}  // namespace

void FloatSum::Add(double value) {
  if (std::isfinite(value)) {
    finite.Add(value);
  } else {
    nonfinite += value;
  }
}

void FloatSum::Add(const FloatSum& other) {
  finite.Add(other.finite);
  nonfinite += other.nonfinite;
}

double FloatSum::ToDouble() const {
  if (std::isnan(nonfinite)) return kNan;
  return std::isinf(nonfinite) ? nonfinite : finite.ToDouble();
}

double Maximum(double a, double b) {
  if (std::isnan(a) || std::isnan(b)) return kNan;
  return Rank(a) < Rank(b) ? b : a;
}

double Minimum(double a, double b) {
  if (std::isnan(a) || std::isnan(b)) return kNan;
  return Rank(b) < Rank(a) ? b : a;
}

}  // namespace gradcoord
