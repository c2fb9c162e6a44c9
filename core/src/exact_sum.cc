#include "gradcoord/core/exact_sum.h"

#include <algorithm>

#include "gradcoord/core/check.h"
#include "limbs.h"

namespace gradcoord {

void ExactSum::Add(double value) {
  const DoubleParts parts = Decompose(value);
  const Int128 integer = parts.integer;
  AddScaled(parts.negative ? -integer : integer, parts.exponent);
}

void ExactSum::AddSquare(double value) {
  const DoubleParts parts = Decompose(value);
  AddScaled(Int128{parts.integer} * parts.integer, 2 * parts.exponent);
}

void ExactSum::AddScaled(Int128 integer, int exponent) {
  GRADCOORD_CHECK(exponent >= kLowestExponent && exponent <= kHighestExponent);
  if (integer == 0) return;
  const int limb = (exponent - kLowestExponent) / 64;
  const int shift = (exponent - kLowestExponent) % 64;
  const Uint128 low = static_cast<Uint128>(integer) << shift;
  lanes_[limb] += static_cast<uint64_t>(low);
  lanes_[limb + 1] += static_cast<uint64_t>(low >> 64);
  lanes_[limb + 2] += integer >> 64 >> (64 - shift);  // Carries the sign.
  Touch(limb, limb + 3);
}

void ExactSum::Add(const ExactSum& other) {
  for (int i = other.begin_; i < other.end_; ++i) lanes_[i] += other.lanes_[i];
  Touch(other.begin_, other.end_);
}

bool ExactSum::AddLimbs(bool negative, uint32_t first_limb, std::span<const uint64_t> limbs) {
  if (first_limb > kInputLimbs || limbs.size() > kInputLimbs - first_limb) return false;
  if (limbs.empty()) return true;
  for (size_t i = 0; i < limbs.size(); ++i) {
    const Int128 limb = limbs[i];
    lanes_[first_limb + i] += negative ? -limb : limb;
  }
  Touch(static_cast<int>(first_limb), static_cast<int>(first_limb + limbs.size()));
  return true;
}

void ExactSum::Clear() {
  for (int i = begin_; i < end_; ++i) lanes_[i] = 0;
  begin_ = kLimbs;
  end_ = 0;
}

ExactSum::Digits ExactSum::ToDigits() const {
  Digits out;
  if (begin_ >= end_) return out;
  const auto carry_through = [&](bool negate) {
    Int128 carry = 0;
    for (int i = begin_; i < end_; ++i) {
      carry += negate ? -lanes_[i] : lanes_[i];
      out.limbs_[i] = static_cast<uint64_t>(carry);
      carry >>= 64;
    }
    out.limbs_[end_] = static_cast<uint64_t>(carry);
    return carry;
  };
  out.negative_ = carry_through(false) < 0;
  if (out.negative_) carry_through(true);

  int begin = begin_;
  int end = end_ + 1;
  while (begin < end && out.limbs_[end - 1] == 0) --end;
  while (begin < end && out.limbs_[begin] == 0) ++begin;
  out.first_ = begin < end ? begin : 0;
  out.count_ = end - begin;
  return out;
}

WideFloat ExactSum::Magnitude() const {
  const Digits digits = ToDigits();
  return RoundLimbs(digits.limbs(), kLowestExponent + 64 * digits.first_limb(), false);
}

double ExactSum::ToDouble() const {
  const double magnitude = Magnitude().ToDouble();
  return IsNegative() ? -magnitude : magnitude;
}

bool operator==(const ExactSum& a, const ExactSum& b) {
  const ExactSum::Digits x = a.ToDigits();
  const ExactSum::Digits y = b.ToDigits();
  return x.negative() == y.negative() && x.first_limb() == y.first_limb() &&
         std::equal(x.limbs().begin(), x.limbs().end(), y.limbs().begin(), y.limbs().end());
}

void ExactSum::Touch(int begin, int end) {
  begin_ = std::min(begin_, begin);
  end_ = std::max(end_, end);
}

}  // namespace gradcoord
