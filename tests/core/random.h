#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <cstdint>
#include <random>

namespace gradcoord::test {

// The same numbers on every run and platform. --gtest_random_seed=N picks others.
class Random {
 public:
  uint64_t Bits() { return engine_(); }

  // From `low` to `high`, both included.
  int Between(int low, int high) { return low + static_cast<int>(Bits() % (high - low + 1)); }

  bool OneIn(int count) { return Between(1, count) == 1; }

  // Of either sign, with an exponent field in the given range; 0 is that of the subnormals.
  double Double(int low_field = 0, int high_field = 2046) {
    const uint64_t field = Between(low_field, high_field);
    return std::bit_cast<double>((Bits() & ~(uint64_t{0x7ff} << 52)) | field << 52);
  }

 private:
  std::mt19937_64 engine_{static_cast<uint64_t>(testing::GTEST_FLAG(random_seed))};
};

}  // namespace gradcoord::test
