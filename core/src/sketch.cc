#include "gradcoord/core/sketch.h"

#include <array>
#include <cmath>
#include <numeric>

namespace gradcoord::sketch {
namespace {

constexpr uint64_t kLimbResidue = 59;  // 2^64 modulo the prime.

constexpr uint64_t Reduce(Uint128 value) {
  while (value >> 64 != 0) value = (value >> 64) * kLimbResidue + static_cast<uint64_t>(value);
  return static_cast<uint64_t>(value >= kPrime ? value - kPrime : value);
}

constexpr auto kLimbWeights = [] {
  std::array<uint64_t, ExactSum::kLimbs> weights{1};
  for (size_t i = 1; i < weights.size(); ++i) {
    weights[i] = Reduce(Uint128{weights[i - 1]} * kLimbResidue);
  }
  return weights;
}();

}  // namespace

uint64_t Add(uint64_t a, uint64_t b) { return Reduce(Uint128{a} + b); }

uint64_t Negate(uint64_t a) { return a == 0 ? 0 : kPrime - a; }

uint64_t Multiply(uint64_t a, uint64_t b) { return Reduce(Uint128{a} * b); }

uint64_t Residue(const ExactSum& sum) {
  const ExactSum::Digits digits = sum.ToDigits();
  uint64_t residue = 0;
  size_t index = digits.first_limb();
  for (const uint64_t limb : digits.limbs()) {
    residue = Reduce(Uint128{limb} * kLimbWeights[index++] + residue);
  }
  return digits.negative() ? Negate(residue) : residue;
}

uint64_t HashName(std::string_view name) {
  uint64_t hash = name.size();
  for (const unsigned char c : name) hash = Mix(hash + c);
  return hash;
}

double Dot(const SignedSums& a, const SignedSums& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double Norm(const SignedSums& sums) { return std::sqrt(Dot(sums, sums)); }

SignedSums Plus(SignedSums a, double factor, const SignedSums& b) {
  for (int i = 0; i < kBuckets; ++i) a[i] += factor * b[i];
  return a;
}

double RoundingAllowance(double additions, double variance) {
  return 4 * std::sqrt(additions * variance);
}

}  // namespace gradcoord::sketch
