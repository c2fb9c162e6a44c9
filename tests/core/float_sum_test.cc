#include "gradcoord/core/exact_sum.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <limits>
#include <vector>

#include "gradcoord/core/elementwise_sum.h"
#include "random.h"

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

TEST(FloatSums, EachHasTheBitsOfAFloatSum) {
  Random random;
  // The ranges of exponent fields are within one integer's reach, about at it, and far beyond it.
  const std::vector<std::pair<int, int>> fields = {
      {1020, 1030}, {990, 1050}, {0, 40}, {2040, 2046}, {0, 2046}};
  for (int trial = 0; trial < 500; ++trial) {
    FloatSums sums(fields.size());
    std::vector<FloatSum> wanted(fields.size());
    std::vector<double> terms(fields.size());
    for (int count = random.Between(1, 9); count > 0; --count) {
      for (size_t i = 0; i < fields.size(); ++i) {
        const std::array odd = {-terms[i], -terms[i], -0.0, kInfinity, std::nan("")};
        terms[i] = random.OneIn(5) ? odd[random.Between(0, 4)]
                                   : random.Double(fields[i].first, fields[i].second);
        wanted[i].Add(terms[i]);
      }
      sums.Add(terms);
      for (size_t i = 0; i < fields.size(); ++i) {
        ASSERT_EQ(std::bit_cast<uint64_t>(sums.ToDouble(i)),
                  std::bit_cast<uint64_t>(wanted[i].ToDouble()));
      }
    }
  }
}

TEST(FloatSums, TheMostTermsAtTheEndOfItsReachDoNotOverflow) {
  const double largest = std::nextafter(0x1p29, 0);
  FloatSums sums(1);
  sums.Add(std::array{1.0});
  for (size_t i = 1; i < FloatSums::kMostTerms; ++i) sums.Add(std::array{largest});
  EXPECT_EQ(sums.ToDouble(0), std::fma(largest, FloatSums::kMostTerms - 1, 1));
}

TEST(ElementwiseSum, EachHasTheBitsOfAFloatSumInAnyRoundingMode) {
  Random random;
  // Pairs hold the first range's sums, and the others' now and then: by span, or by overflow.
  const std::vector<std::pair<int, int>> fields = {
      {1020, 1030}, {990, 1050}, {0, 70}, {2044, 2046}, {0, 2046}};
  const std::array modes = {FE_TONEAREST, FE_UPWARD, FE_TOWARDZERO};
  for (int trial = 0; trial < 3000; ++trial) {
    const auto [lowest, highest] = fields[trial % fields.size()];
    std::optional<ElementwiseSum> sum;
    std::array<FloatSum, 3> wanted;
    std::array<double, 3> terms{};
    std::array<double, 3> found{};
    for (int count = random.Between(1, 9); count > 0; --count) {
      for (size_t i = 0; i < terms.size(); ++i) {
        const std::array odd = {-terms[i], -terms[i], -0.0, kLargest, -kInfinity, -std::nan("7")};
        terms[i] = random.OneIn(12) ? odd[random.Between(0, 5)] : random.Double(lowest, highest);
        wanted[i].Add(terms[i]);
      }
      std::fesetround(modes[trial % modes.size()]);
      if (sum) {
        sum->Add(terms);
      } else {
        sum.emplace(terms);
      }
      sum->Round(found);
      std::fesetround(FE_TONEAREST);
      for (size_t i = 0; i < terms.size(); ++i) {
        ASSERT_EQ(std::bit_cast<uint64_t>(found[i]), std::bit_cast<uint64_t>(wanted[i].ToDouble()));
      }
    }
  }
}

TEST(ElementwiseSum, ATermFarBelowBothHalvesStillBreaksATie) {
  ElementwiseSum sum(std::array{3.0, 1.0, 1.0});
  sum.Add(std::array{4.0, 0x1p-53, 0x1p-53});
  sum.Add(std::array{5.0, kSmallest, 0.0});
  std::array<double, 3> found{};
  sum.Round(found);
  EXPECT_EQ(found, (std::array{12.0, 1 + 0x1p-52, 1.0}));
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
