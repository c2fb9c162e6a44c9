#pragma once

#include <cstdint>

#include "gradcoord/core/exact_sum.h"

// Arithmetic modulo a prime, for the replica sketch: one word per rank, the weighted total of its
// shards' sums of squares. The coordinator picks the weights so that equal copies cancel.
namespace gradcoord::sketch {

inline constexpr uint64_t kPrime = ~uint64_t{0} - 58;  // 2^64 - 59

// Arguments and results are below kPrime.
uint64_t Add(uint64_t a, uint64_t b);
uint64_t Negate(uint64_t a);
uint64_t Multiply(uint64_t a, uint64_t b);

// The sum's fixed-point integer modulo kPrime.
uint64_t Residue(const ExactSum& sum);

}  // namespace gradcoord::sketch
