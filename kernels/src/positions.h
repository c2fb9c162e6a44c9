#pragma once

#include <cstddef>
#include <cstdint>

#include "gradcoord/core/sketch.h"

// What a position is worth in the checksum and in a projection, on CPUs and GPUs.
namespace gradcoord::kernels {

inline constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

// The checksum sees the whole tensor's bytes as rows of 32-bit words. It is the sum, modulo 2^64,
// of each word times its row's weight times its column's. So a vector needs one weight, and columns
// are weighted once, at the end. Weights are odd, so no change to a single word is missed. They are
// hashed, because an arithmetic progression is blind to such changes as (+, -, -, +).
inline constexpr size_t kColumns = 16;
inline constexpr size_t kRowBytes = kColumns * sizeof(uint32_t);

// Rows are numbered modulo 2^32.
constexpr uint32_t RowWeight(uint32_t row) {
  uint32_t bits = row + 0x9e3779b1;
  bits = (bits ^ bits >> 16) * 0x7feb352d;
  bits = (bits ^ bits >> 15) * 0x846ca68b;
  return (bits ^ bits >> 16) | 1;
}

constexpr uint64_t ColumnWeight(size_t column) {
  return sketch::Mix((column + 1) * kGoldenRatio) | 1;
}

// A projection negates the element at position p if bit p % kSignGroup of Signs(p) is set, and adds
// it to a bucket.
inline constexpr size_t kSignGroup = 64;

constexpr uint64_t Signs(uint64_t position) {
  return sketch::Mix((position / kSignGroup + 1) * kGoldenRatio);
}

// Each run of kBuckets elements starts at a bucket of its own, or a matrix's column would fill only
// one. The next run's signs choose it. `signs` are the position's.
constexpr unsigned BucketOf(uint64_t position, uint64_t signs) {
  const unsigned next_run = (position / sketch::kBuckets + 1) * sketch::kBuckets % kSignGroup;
  return (position + (signs >> next_run)) % sketch::kBuckets;
}

}  // namespace gradcoord::kernels
