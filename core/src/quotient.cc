#include "gradcoord/core/quotient.h"

#include <algorithm>
#include <vector>

#include "gradcoord/core/check.h"
#include "limbs.h"

namespace gradcoord {
namespace {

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

WideFloat SumOfQuotients(std::span<const CopiedSum> terms) {
  if (terms.size() == 1 && terms[0].copies == 1) return terms[0].sum.Magnitude();

  // A total is at least 2^-32 of limb 0, so two more limbs below that one leave it 96 bits.
  constexpr int kBelow = 2;
  const size_t length = kBelow + ExactSum::kLimbs + terms.size() / 2 + 1;

  // Everything goes over the product of the divisors.
  Limbs numerator(length);
  Limbs scaled;
  for (const CopiedSum& term : terms) {
    GRADCOORD_CHECK(term.copies != 0);
    const ExactSum::Digits digits = term.sum.ToDigits();
    scaled.assign(length, 0);
    std::copy(digits.limbs().begin(), digits.limbs().end(),
              scaled.begin() + kBelow + digits.first_limb());
    for (const CopiedSum& other : terms) {
      if (&other != &term) MultiplyBy(scaled, other.copies);
    }
    AddTo(numerator, scaled);
  }
  bool inexact = false;
  for (const CopiedSum& term : terms) inexact = DivideBy(numerator, term.copies) || inexact;
  return RoundLimbs(numerator, ExactSum::kLowestExponent - 64 * kBelow, inexact);
}

}  // namespace gradcoord
