#include "gradcoord/core/exact_sum.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "gradcoord/core/check.h"

namespace gradcoord {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Orders values by their bits, because a caller's flush-to-zero mode makes subnormals equal.
int64_t Rank(double value) {
  const auto bits = std::bit_cast<int64_t>(value);
  return bits < 0 ? bits ^ std::numeric_limits<int64_t>::max() : bits;
}

// Rounds (limbs + a fraction, if `inexact`) * 2^exponent. Limbs are least significant first; an
// inexact value is at least 2^64.
WideFloat RoundLimbs(std::span<const uint64_t> limbs, int exponent, bool inexact) {
  while (!limbs.empty() && limbs.back() == 0) limbs = limbs.first(limbs.size() - 1);
  if (limbs.empty()) return {};
  if (limbs.size() == 1) return WideFloat::FromInteger(limbs[0], exponent);
  const auto below = limbs.first(limbs.size() - 2);
  inexact = inexact || std::any_of(below.begin(), below.end(), [](uint64_t l) { return l != 0; });
  return WideFloat::FromInteger(Uint128{limbs.back()} << 64 | limbs[below.size()],
                                exponent + 64 * static_cast<int>(below.size()), inexact);
}

// A natural number, least significant limb first, long enough that nothing carries out of it.
using Limbs = std::vector<uint64_t>;

void MultiplyBy(Limbs& number, uint32_t factor) {
  Uint128 carry = 0;
  for (uint64_t& limb : number) {
    carry += Uint128{limb} * factor;
    limb = static_cast<uint64_t>(carry);
    carry >>= 64;
  }
}

void AddTo(Limbs& number, const Limbs& addend) {
  Uint128 carry = 0;
  for (size_t i = 0; i < number.size(); ++i) {
    carry += Uint128{number[i]} + addend[i];
    number[i] = static_cast<uint64_t>(carry);
    carry >>= 64;
  }
}

// Returns whether there was a remainder.
bool DivideBy(Limbs& number, uint32_t divisor) {
  Uint128 rest = 0;
  for (auto limb = number.rbegin(); limb != number.rend(); ++limb) {
    rest = rest << 64 | *limb;
    *limb = static_cast<uint64_t>(rest / divisor);
    rest %= divisor;
  }
  return rest != 0;
}

}  // namespace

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
  const Digits digits = ToDigits();
  const double magnitude =
      RoundLimbs(digits.limbs(), kLowestExponent + 64 * digits.first_limb(), false).ToDouble();
  return digits.negative() ? -magnitude : magnitude;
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

void FloatSums::Add(std::span<const double> terms) {
  constexpr int kReach = 28;
  static_assert(53 + 2 * kReach + std::countr_zero(kMostTerms) <= 126);
  ++terms_;
  GRADCOORD_CHECK(terms.size() == sums_.size() && terms_ <= kMostTerms);
  for (size_t i = 0; i < terms.size(); ++i) {
    Sum& sum = sums_[i];
    if (std::isfinite(terms[i])) {
      const DoubleParts parts = Decompose(terms[i]);
      if (parts.integer == 0) continue;
      if (sum.near == 0) sum.exponent = parts.exponent - kReach;
      if (const int shift = parts.exponent - sum.exponent; shift >= 0 && shift <= 2 * kReach) {
        const auto integer = static_cast<int64_t>(parts.integer);
        sum.near += Int128{parts.negative ? -integer : integer} << shift;
        continue;
      }
    }
    if (!sum.far) sum.far = std::make_unique<FloatSum>();
    sum.far->Add(terms[i]);
  }
}

double FloatSums::ToDouble(size_t index) const {
  const Sum& sum = sums_[index];
  if (sum.far) {
    FloatSum whole = *sum.far;
    whole.finite.AddScaled(sum.near, sum.exponent);
    return whole.ToDouble();
  }
  const bool negative = sum.near < 0;
  const double magnitude =
      WideFloat::FromInteger(negative ? -sum.near : sum.near, sum.exponent).ToDouble();
  return negative ? -magnitude : magnitude;
}

double Maximum(double a, double b) {
  if (std::isnan(a) || std::isnan(b)) return kNan;
  return Rank(a) < Rank(b) ? b : a;
}

double Minimum(double a, double b) {
  if (std::isnan(a) || std::isnan(b)) return kNan;
  return Rank(b) < Rank(a) ? b : a;
}

WideFloat SumOfQuotients(std::span<const CopiedSum> terms) {
  if (terms.size() == 1 && terms[0].copies == 1) return terms[0].sum.Magnitude();

  // Only the limbs that some term uses are worked on.
  int begin = ExactSum::kLimbs;
  int end = 0;
  for (const CopiedSum& term : terms) {
    GRADCOORD_CHECK(term.copies != 0);
    const ExactSum::Digits digits = term.sum.ToDigits();
    if (digits.limbs().empty()) continue;
    begin = std::min(begin, digits.first_limb());
    end = std::max(end, digits.first_limb() + static_cast<int>(digits.limbs().size()));
  }
  if (begin >= end) return {};
  // The total is at least 2^-32 of the lowest of them, so two more below that leave it 96 bits.
  begin -= 2;
  const size_t length = end - begin + terms.size() / 2 + 1;

  // Everything goes over the product of the divisors.
  Limbs numerator(length);
  Limbs scaled;
  for (const CopiedSum& term : terms) {
    const ExactSum::Digits digits = term.sum.ToDigits();
    if (digits.limbs().empty()) continue;
    scaled.assign(length, 0);
    std::ranges::copy(digits.limbs(), scaled.begin() + (digits.first_limb() - begin));
    for (const CopiedSum& other : terms) {
      if (&other != &term) MultiplyBy(scaled, other.copies);
    }
    AddTo(numerator, scaled);
  }
  bool inexact = false;
  for (const CopiedSum& term : terms) inexact = DivideBy(numerator, term.copies) || inexact;
  return RoundLimbs(numerator, ExactSum::kLowestExponent + 64 * begin, inexact);
}

}  // namespace gradcoord
