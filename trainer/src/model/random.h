#pragma once

#include <cstdint>

namespace gradcoord::trainer {

// What a sequence of random numbers is for. Each purpose gets its own, so none disturbs another.
enum class Purpose : uint64_t { kParameters = 1, kBatch = 2, kDeal = 3, kMicrobatches = 4 };

// SplitMix64. The standard distributions differ between libraries, and ranks on different machines
// must draw the same numbers. Each is a local value of the function that draws from it.
class Random {
 public:
  Random(uint64_t seed, Purpose purpose, uint64_t index)
      : state_(Mix(Mix(Mix(seed) + static_cast<uint64_t>(purpose)) + index)) {}

  uint64_t Next() { return Mix(state_ += 0x9e3779b97f4a7c15); }

  // From 0 to bound - 1. The bias is at most bound / 2^64.
  uint64_t Below(uint64_t bound) { return Next() % bound; }

  // In [-1, 1), and exact as a float32.
  double Signed() { return static_cast<double>(Next() >> 40) * 0x1p-23 - 1; }

  // A bijection in which every input bit reaches every output bit.
  static constexpr uint64_t Mix(uint64_t word) {
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return word ^ word >> 31;
  }

 private:
  uint64_t state_;
};

}  // namespace gradcoord::trainer
