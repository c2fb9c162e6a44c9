#include "gradcoord/core/wide_float.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "gradcoord/core/check.h"

namespace gradcoord {
namespace {

constexpr int kFractionBits = 52;
constexpr int kSubnormalExponent = -1074;

int BitWidth(Uint128 value) {
  const auto high = static_cast<uint64_t>(value >> 64);
  return high != 0 ? 128 - std::countl_zero(high)
                   : 64 - std::countl_zero(static_cast<uint64_t>(value));
}

bool LowBitsSet(Uint128 value, int bits) { return (value & ((Uint128{1} << bits) - 1)) != 0; }

}  // namespace

DoubleParts Decompose(double value) {
  const auto bits = std::bit_cast<uint64_t>(value);
  const auto biased = static_cast<int>(bits >> kFractionBits & 0x7ff);
  GRADCOORD_CHECK(biased != 0x7ff);
  const uint64_t one = uint64_t{1} << kFractionBits;
  const uint64_t fraction = bits & (one - 1);
  const bool negative = bits >> 63 != 0;
  if (biased == 0) return {negative, fraction, kSubnormalExponent};
  return {negative, one | fraction, kSubnormalExponent + biased - 1};
}

WideFloat::WideFloat(double value) {
  const DoubleParts parts = Decompose(value);
  *this = FromInteger(parts.integer, parts.exponent);
}

WideFloat WideFloat::FromInteger(Uint128 integer, int exponent, bool inexact) {
  WideFloat out;
  if (integer == 0) return out;
  const int excess = BitWidth(integer) - 64;
  if (excess > 0) inexact = inexact || LowBitsSet(integer, excess);
  out.mantissa_ = static_cast<uint64_t>(excess > 0 ? integer >> excess : integer << -excess);
  out.mantissa_ |= inexact ? 1 : 0;
  out.exponent_ = exponent + excess;
  return out;
}

double WideFloat::ToDouble() const {
  if (is_zero() || exponent_ < kSubnormalExponent - 64) return 0;
  if (exponent_ + 63 > 1023) return std::numeric_limits<double>::infinity();
  const int dropped = std::max(63 - kFractionBits, kSubnormalExponent - exponent_);
  const Uint128 wide = mantissa_;
  auto kept = static_cast<uint64_t>(wide >> dropped);
  const bool half = (wide >> (dropped - 1) & 1) != 0;
  if (half && (LowBitsSet(wide, dropped - 1) || (kept & 1) != 0)) ++kept;
  // The leading bit, and any carry out of the rounding, add themselves to the exponent field.
  const auto field = static_cast<uint64_t>(exponent_ + dropped - kSubnormalExponent);
  return std::bit_cast<double>((field << kFractionBits) + kept);
}

WideFloat WideFloat::Sqrt() const {
  if (is_zero()) return {};
  const int shift = exponent_ % 2 == 0 ? 64 : 63;
  const Uint128 square = Uint128{mantissa_} << shift;
  // Newton's steps fall towards the integer root from above, and stop falling at it.
  Uint128 root = ~uint64_t{0};
  for (Uint128 next = (root + square / root) / 2; next < root; next = (root + square / root) / 2) {
    root = next;
  }
  return FromInteger(root, (exponent_ - shift) / 2, root * root != square);
}

WideFloat operator+(WideFloat a, WideFloat b) {
  if (a < b) std::swap(a, b);
  if (b.is_zero()) return a;
  const int gap = std::min(a.exponent_ - b.exponent_, 127);
  const Uint128 smaller = Uint128{b.mantissa_} << 63;
  return WideFloat::FromInteger((Uint128{a.mantissa_} << 63) + (smaller >> gap), a.exponent_ - 63,
                                LowBitsSet(smaller, gap));
}

WideFloat operator*(WideFloat a, WideFloat b) {
  return WideFloat::FromInteger(Uint128{a.mantissa_} * b.mantissa_, a.exponent_ + b.exponent_);
}

WideFloat operator/(WideFloat a, WideFloat b) {
  GRADCOORD_CHECK(!b.is_zero());
  const Uint128 dividend = Uint128{a.mantissa_} << 64;
  return WideFloat::FromInteger(dividend / b.mantissa_, a.exponent_ - 64 - b.exponent_,
                                dividend % b.mantissa_ != 0);
}

std::strong_ordering operator<=>(WideFloat a, WideFloat b) {
  if (a.is_zero() || b.is_zero() || a.exponent_ == b.exponent_) return a.mantissa_ <=> b.mantissa_;
  return a.exponent_ <=> b.exponent_;
}

}  // namespace gradcoord
