#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "gradcoord/core/exact_sum.h"

// A few numbers that stand for a whole tensor.
namespace gradcoord::sketch {

// Arithmetic modulo a prime, for the replica sketch: the weighted total of a rank's sums of
// squares. The coordinator picks the weights so that equal copies cancel.
inline constexpr uint64_t kPrime = ~uint64_t{0} - 58;  // 2^64 - 59

// Arguments and results are below kPrime.
uint64_t Add(uint64_t a, uint64_t b);
uint64_t Negate(uint64_t a);
uint64_t Multiply(uint64_t a, uint64_t b);

// The sum's fixed-point integer modulo kPrime.
uint64_t Residue(const ExactSum& sum);

// SplitMix64's output for this state.
constexpr uint64_t Mix(uint64_t state) {
  state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
  state = (state ^ state >> 27) * 0x94d049bb133111eb;
  return state ^ state >> 31;
}

// The same on every machine and in every release.
uint64_t HashName(std::string_view name);

// A tensor's elements, each with a pseudo-random sign that depends on its position, added up in a
// few buckets. That is linear, so the sums of shards, or of microbatches, add up to the whole's.
// And the sums' 2-norm estimates the tensor's, whatever its pattern, to about 18%: so the distance
// between two tensors' sums estimates that between the tensors.
inline constexpr int kBuckets = 16;
using SignedSums = std::array<double, kBuckets>;

double Dot(const SignedSums& a, const SignedSums& b);
double Norm(const SignedSums& sums);
SignedSums Plus(SignedSums a, double factor, const SignedSums& b);  // a + factor * b

struct Projection {
  SignedSums sums{};
  double squares = 0;  // Rounded, unlike the read pass's.
};

// The balance check totals the partitions in this many sets, one for each bit of a mask.
inline constexpr int kBalanceSets = 32;
inline int BalanceSetOf(std::string_view name) { return HashName(name) % kBalanceSets; }

// How far so many `additions` in a row can take gradients from their exact sum, in the 2-norm. For
// `variance`, square each term's norm and the sum's, each times its type's relative rounding error,
// and add them. That is about ten times the usual error, which leaves room for the estimate's.
double RoundingAllowance(double additions, double variance);

}  // namespace gradcoord::sketch
