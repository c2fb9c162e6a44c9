#include "gradcoord/core/exact_sum.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

namespace gradcoord::test {
namespace {

constexpr double kLargest = std::numeric_limits<double>::max();
constexpr double kSmallest = std::numeric_limits<double>::denorm_min();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

TEST(FloatSum, AddOfNonFiniteTermsEndsAsIeeeAdditionDoes) {
  const auto merged = [](double a, double b) {
    FloatSum first;
    FloatSum second;
    first.Add(a);
    second.Add(b);
    second.Add(1.0);
    first.Add(second);
    return first;
  };
  EXPECT_EQ(merged(1e300, -1e300).ToDouble(), 1);
  EXPECT_EQ(merged(kLargest, -kInfinity).ToDouble(), -kInfinity);
  EXPECT_EQ(merged(kInfinity, kInfinity).ToDouble(), kInfinity);
  EXPECT_EQ(std::bit_cast<uint64_t>(merged(kInfinity, -kInfinity).ToDouble()), 0x7ff8000000000000U);
  const FloatSum sum = merged(2, -std::nan("7"));
  EXPECT_EQ(std::bit_cast<uint64_t>(sum.ToDouble()), 0x7ff8000000000000U);
}

TEST(FloatSum, MaximumAndMinimumInEitherOrderRankZerosAndLetNanWin) {
  const std::vector<double> ascending{-kInfinity, -2, -kSmallest, -0.0, 0.0, kSmallest, kInfinity};
  const auto bits = [](double value) { return std::bit_cast<uint64_t>(value); };
  for (size_t i = 0; i < ascending.size(); ++i) {
    for (size_t j = 0; j < ascending.size(); ++j) {
      EXPECT_EQ(bits(Maximum(ascending[i], ascending[j])), bits(ascending[std::max(i, j)]));
      EXPECT_EQ(bits(Minimum(ascending[i], ascending[j])), bits(ascending[std::min(i, j)]));
    }
    for (const auto pick : {Maximum, Minimum}) {
      EXPECT_TRUE(std::isnan(pick(ascending[i], -std::nan(""))));
      EXPECT_TRUE(std::isnan(pick(std::nan(""), ascending[i])));
    }
  }
}

}  // namespace
}  // namespace gradcoord::test
