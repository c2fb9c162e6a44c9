#include "gradcoord/core/exact_sum.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "core/random.h"
#include "support/rational.h"

namespace gradcoord::test {
namespace {

constexpr double kLargest = std::numeric_limits<double>::max();
constexpr double kSmallest = std::numeric_limits<double>::denorm_min();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

ExactSum SumOf(std::initializer_list<double> values) {
  ExactSum sum;
  for (const double value : values) sum.Add(value);
  return sum;
}

TEST(ExactSum, AddOfValuesAndSquaresInAnyRangeIsExactAndRoundsToNearest) {
  Random random;
  for (int trial = 0; trial < 500; ++trial) {
    const int high = random.Between(0, 2046);
    const int low = std::max(0, high - random.Between(0, trial % 2 == 0 ? 80 : 2046));
    ExactSum sum;
    Rational exact;
    for (int left = random.Between(1, 30); left > 0; --left) {
      const double value = random.Double(low, high);
      const bool square = trial % 3 == 0 && random.OneIn(2);
      square ? sum.AddSquare(value) : sum.Add(value);
      exact += Rational(value) * (square ? value : 1);
    }
    ASSERT_EQ(ToRational(sum), exact) << trial;
    ASSERT_EQ(sum.ToDouble(), Nearest(exact)) << trial;
    ASSERT_EQ(sum.IsNegative(), exact < 0) << trial;
  }
}

TEST(ExactSum, AddScaledOfExtremeIntegersAtEveryExponentIsExact) {
  const auto largest = static_cast<Int128>(~Uint128{0} >> 1);
  for (int exponent = ExactSum::kLowestExponent; exponent <= ExactSum::kHighestExponent;
       ++exponent) {
    ExactSum sum;
    sum.AddScaled(largest, exponent);
    sum.AddScaled(largest, exponent);
    ASSERT_EQ(ToRational(sum), Scaled(Scaled(1, 128) - 2, exponent));
    sum.AddScaled(-largest - 1, exponent);
    sum.AddScaled(-largest - 1, exponent);
    ASSERT_EQ(ToRational(sum), Scaled(-2, exponent));
  }
}

TEST(ExactSum, AddScaledOutsideItsRangeStopsTheProcess) {
  EXPECT_DEATH(ExactSum().AddScaled(1, ExactSum::kLowestExponent - 1), "invariant broken");
  EXPECT_DEATH(ExactSum().AddScaled(1, ExactSum::kHighestExponent + 1), "invariant broken");
}

TEST(ExactSum, CancellingTheLargestValuesLeavesTheSmallest) {
  EXPECT_EQ(SumOf({kLargest, kLargest, -kSmallest, -kLargest, -kLargest}).ToDouble(), -kSmallest);
  EXPECT_EQ(SumOf({kLargest, -kLargest}), ExactSum());
  EXPECT_TRUE(SumOf({-0.0, 5, -5}).IsZero());
  EXPECT_FALSE(SumOf({-0.0, 5, -5}).IsNegative());
}

TEST(ExactSum, ToDoubleAtATieGoesToEvenUnlessAnyLowerBitIsSet) {
  EXPECT_EQ(SumOf({1, 0x1p-53}).ToDouble(), 1);
  EXPECT_EQ(SumOf({1, 0x1p-53, kSmallest}).ToDouble(), 1 + 0x1p-52);
  EXPECT_EQ(SumOf({1, 0x3p-53}).ToDouble(), 1 + 0x1p-51);
  EXPECT_EQ(SumOf({1, 0x3p-53, -kSmallest}).ToDouble(), 1 + 0x1p-52);
  EXPECT_EQ(SumOf({kLargest, 0x1p970}).ToDouble(), kInfinity);
  EXPECT_EQ(SumOf({kLargest, 0x1p970, -kSmallest}).ToDouble(), kLargest);
}

TEST(ExactSum, MergingInAnyOrderOrThroughDigitsGivesTheSameSum) {
  Random random;
  for (int trial = 0; trial < 200; ++trial) {
    ExactSum whole;
    std::vector<ExactSum> parts(random.Between(1, 6));
    for (int i = 0; i < 20; ++i) {
      const double value = random.Double();
      whole.Add(value);
      parts[random.Bits() % parts.size()].Add(value);
    }
    ExactSum merged;
    ExactSum received;
    for (size_t i = 0; i < parts.size(); ++i) {
      merged.Add(parts[i]);
      const ExactSum::Digits digits = parts[parts.size() - 1 - i].ToDigits();
      ASSERT_TRUE(digits.limbs().empty() ||
                  (digits.limbs().front() != 0 && digits.limbs().back() != 0));
      ASSERT_TRUE(received.AddLimbs(digits.negative(), digits.first_limb(), digits.limbs()));
    }
    ASSERT_EQ(merged, whole);
    ASSERT_EQ(received, whole);
  }
}

TEST(ExactSum, EqualityTellsSignPlaceAndDigitsApart) {
  EXPECT_EQ(SumOf({1, 2}), SumOf({0x1p100, 3, -0x1p100}));
  EXPECT_NE(SumOf({3}), SumOf({-3}));
  EXPECT_NE(SumOf({3}), SumOf({0x3p64}));
  EXPECT_NE(SumOf({3}), SumOf({2}));
}

TEST(ExactSum, AddLimbsOutOfRangeIsRefusedAndAddsNothing) {
  const std::vector<uint64_t> limbs{1, ~uint64_t{0}};
  ExactSum sum;
  for (const uint32_t first : {68U, 69U, 70U, ~0U}) EXPECT_FALSE(sum.AddLimbs(false, first, limbs));
  EXPECT_TRUE(sum.IsZero());
  ASSERT_TRUE(sum.AddLimbs(true, 67, limbs));
  ASSERT_TRUE(sum.AddLimbs(true, 67, limbs));
  EXPECT_EQ(ToRational(sum),
            Scaled(Scaled(1, 64) - Scaled(1, 128) - 1, ExactSum::kLowestExponent + 64 * 67 + 1));
}

TEST(ExactSum, ClearLeavesNothingBehind) {
  ExactSum sum = SumOf({kLargest, kSmallest});
  sum.Clear();
  sum.Add(kLargest);
  sum.Add(-kSmallest);
  EXPECT_EQ(ToRational(sum), Rational(kLargest) - kSmallest);
}

}  // namespace
}  // namespace gradcoord::test
