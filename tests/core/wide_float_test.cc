#include "gradcoord/core/wide_float.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <vector>

#include "core/random.h"
#include "gradcoord/core/exact_sum.h"
#include "support/rational.h"

namespace gradcoord::test {
namespace {

// The top 64 bits, with the last set if any bit below them is.
Rational RoundedToOdd(const Rational& value) {
  if (value == 0) return 0;
  const int64_t exponent = FloorLog2(value) - 63;
  const Rational scaled = Scaled(value, -exponent);
  mpz_class mantissa = scaled.get_num() / scaled.get_den();
  if (scaled.get_den() != 1) mantissa |= 1;
  return Scaled(mantissa, exponent);
}

// Long runs of ones and zeros reach the carries and the exact cases that random bits miss.
WideFloat RandomWide(Random& random, int low_exponent, int high_exponent) {
  uint64_t mantissa = random.OneIn(3) ? ~uint64_t{0} : random.Bits();
  if (random.OneIn(2)) mantissa = (mantissa >> random.Between(0, 63)) | 1;
  return WideFloat::FromInteger(mantissa, random.Between(low_exponent, high_exponent));
}

TEST(WideFloat, FromAnyFiniteDoubleKeepsItsMagnitude) {
  Random random;
  for (int field = 0; field <= 2046; ++field) {
    const double value = random.Double(field, field);
    ASSERT_EQ(ToRational(WideFloat(value)), std::abs(value));
    ASSERT_EQ(WideFloat(value).ToDouble(), std::abs(value));
  }
  EXPECT_EQ(WideFloat(-0.0), WideFloat());
}

TEST(WideFloat, EveryOperationRoundsToOdd) {
  Random random;
  for (int trial = 0; trial < 5000; ++trial) {
    const int range = trial % 4 == 0 ? 5000 : 70;
    const WideFloat a = trial % 100 == 0 ? WideFloat() : RandomWide(random, -range, range);
    const WideFloat b = trial % 100 == 1 ? a : RandomWide(random, -range, range);
    const Rational x = ToRational(a);
    const Rational y = ToRational(b);
    ASSERT_EQ(ToRational(a + b), RoundedToOdd(x + y)) << trial;
    ASSERT_EQ(ToRational(a * b), RoundedToOdd(x * y)) << trial;
    ASSERT_EQ(ToRational(a / b), RoundedToOdd(x / y)) << trial;
    ASSERT_EQ(ToRational(a.Sqrt()), RoundedToOdd(Sqrt(x))) << trial;
    ASSERT_EQ(a <=> b, cmp(x, y) <=> 0) << trial;
  }
}

TEST(WideFloat, ToDoubleNearUnderflowAndOverflowIsTheNearest) {
  Random random;
  for (int trial = 0; trial < 5000; ++trial) {
    const WideFloat value =
        trial % 2 == 0 ? RandomWide(random, -1145, -1020) : RandomWide(random, 955, 1030);
    ASSERT_EQ(value.ToDouble(), Nearest(ToRational(value))) << trial;
  }
  const double smallest = std::numeric_limits<double>::denorm_min();
  EXPECT_EQ(WideFloat::FromInteger(1, -1075).ToDouble(), 0);
  EXPECT_EQ(WideFloat::FromInteger(Uint128{1} << 63, -1138, true).ToDouble(), smallest);
  EXPECT_EQ(WideFloat::FromInteger(3, -1075).ToDouble(), 2 * smallest);
}

TEST(WideFloat, SqrtOfADoubleMatchesTheHardware) {
  Random random;
  for (int trial = 0; trial < 5000; ++trial) {
    const double value = std::abs(random.Double());
    ASSERT_EQ(WideFloat(value).Sqrt().ToDouble(), std::sqrt(value));
  }
}

TEST(SumOfQuotients, OfAnyTermsIsTheExactFractionRoundedOnce) {
  Random random;
  for (int trial = 0; trial < 600; ++trial) {
    std::vector<CopiedSum> terms(random.Between(0, trial % 20 == 0 ? 64 : 5));
    const int low = random.Between(0, 2000);
    Rational exact;
    for (CopiedSum& term : terms) {
      term.copies = trial % 3 == 0 ? ~0U - random.Between(0, 1000) : random.Between(1, 8);
      for (int left = random.Between(0, 3); left > 0; --left) {
        const double value = random.Double(low, trial % 2 == 0 ? low + 40 : 2046);
        trial % 5 == 0 ? term.sum.Add(value) : term.sum.AddSquare(value);
      }
      exact += abs(ToRational(term.sum)) / term.copies;
    }
    ASSERT_EQ(ToRational(SumOfQuotients(terms)), RoundedToOdd(exact)) << trial;
  }
}

TEST(SumOfQuotients, OfTermsThatAreInexactAloneIsExactTogether) {
  std::vector<CopiedSum> terms{{2}, {3}, {6}};
  for (CopiedSum& term : terms) term.sum.Add(1.0);
  EXPECT_EQ(SumOfQuotients(terms), WideFloat(1.0));
}

TEST(SumOfQuotients, OfTheLowestBitOverTheMostCopiesKeepsSixtyFourBits) {
  CopiedSum term{~0U};
  term.sum.AddScaled(1, ExactSum::kLowestExponent);
  EXPECT_EQ(ToRational(SumOfQuotients({&term, 1})), RoundedToOdd(ToRational(term.sum) / ~0U));
}

}  // namespace
}  // namespace gradcoord::test
