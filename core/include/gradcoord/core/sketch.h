#pragma once

#include <array>
#include <cstdint>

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

// A tensor's elements, each with a pseudo-random sign that depends on its position, added up in a
// few buckets. That is linear, so the sums of shards, or of microbatches, add up to the whole's.
// And the sums' 2-norm estimates the tensor's, whatever its pattern, to about 18%: so the distance
// between two tensors' sums estimates that between the tensors.
inline constexpr int kBuckets = 16;
using SignedSums = std::array<double, kBuckets>;

struct Projection {
  SignedSums sums{};
  double squares = 0;  // Rounded, unlike the read pass's.
};

}  // namespace gradcoord::sketch
