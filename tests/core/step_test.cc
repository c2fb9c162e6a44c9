#include "gradcoord/core/step.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "core/random.h"
#include "support/rational.h"

namespace gradcoord::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLargest = std::numeric_limits<double>::max();
constexpr double kSmallest = std::numeric_limits<double>::denorm_min();

GradientTotals TotalsOf(std::initializer_list<double> values) {
  GradientTotals totals;
  for (const double value : values) {
    if (std::isfinite(value)) totals.SquaresFor(1).AddSquare(value);
    totals.maximum = Maximum(totals.maximum, std::abs(value));
  }
  return totals;
}

LossTotals LossOf(double sum, double weight, int64_t count) {
  LossTotals loss;
  loss.Add(sum, weight, count);
  return loss;
}

TEST(ResolveStep, AboveTheLimitClipsToIt) {
  const StepResult result = ResolveStep(TotalsOf({3, -4}), nullptr, {.max_norm = 2, .epsilon = 3});
  EXPECT_EQ(result.norm, 5);
  EXPECT_EQ(result.maximum, 4);
  EXPECT_EQ(result.coefficient, 0.25);
  EXPECT_EQ(result.factor, (Factor{1, -2}));
  EXPECT_TRUE(result.clipped);
  EXPECT_TRUE(result.finite);
}

TEST(ResolveStep, AtTheLimitOrWithNoneOrWithNoGradientGivesAFactorOfOne) {
  for (const StepResult& result :
       {ResolveStep(TotalsOf({3, 4}), nullptr, {.max_norm = 5, .epsilon = 0}),
        ResolveStep(TotalsOf({3, 4}), nullptr, {.max_norm = std::nullopt}),
        ResolveStep({}, nullptr, {.epsilon = 0})}) {
    EXPECT_FALSE(result.clipped);
    EXPECT_EQ(result.coefficient, 1);
    EXPECT_TRUE(result.factor.is_one());
  }
}

TEST(ResolveStep, WithALossDividesByWeightScaleAndReplicasOnce) {
  LossTotals loss = LossOf(-3, 0.5, 7);
  loss.Add(LossOf(-3, 0.5, 7));
  const StepResult result = ResolveStep(TotalsOf({24, 32}), &loss,
                                        {.max_norm = 100, .loss_scale = 8, .loss_replicas = 2});
  EXPECT_EQ(result.loss, -6);
  EXPECT_EQ(result.loss_sum, -3);
  EXPECT_EQ(result.weight, 0.5);
  EXPECT_EQ(result.count, 7);
  EXPECT_EQ(result.norm, 10);
  EXPECT_EQ(result.maximum, 32);
  EXPECT_EQ(result.factor, (Factor{1, -2}));
}

TEST(ResolveStep, WithZeroWeightGivesZeros) {
  LossTotals loss = LossOf(1, 2, 3);
  loss.Clear();
  loss.Add(5, 0, 0);
  const StepResult result = ResolveStep(TotalsOf({3, 4}), &loss, {});
  EXPECT_EQ(result.loss, 0);
  EXPECT_EQ(result.norm, 0);
  EXPECT_EQ(result.count, 0);
  EXPECT_EQ(result.factor, (Factor{0, 0}));
}

TEST(ResolveStep, WithANonFiniteGradientReportsItAndScalesNothing) {
  const LossTotals loss = LossOf(6, 2, 2);
  const StepResult result = ResolveStep(TotalsOf({3, -kInfinity}), &loss, {});
  EXPECT_FALSE(result.finite);
  EXPECT_FALSE(result.clipped);
  EXPECT_EQ(result.norm, kInfinity);
  EXPECT_EQ(result.loss, 3);
  EXPECT_TRUE(result.factor.is_one());
  EXPECT_TRUE(std::isnan(ResolveStep(TotalsOf({std::nan(""), kInfinity}), nullptr, {}).norm));
}

TEST(ResolveStep, WithANonFiniteLossReportsItAsItIs) {
  for (const double weight : {0.0, 2.0}) {
    const LossTotals loss = LossOf(-kInfinity, weight, 1);
    const StepResult result = ResolveStep(TotalsOf({1}), &loss, {});
    EXPECT_EQ(result.loss, -kInfinity);
    EXPECT_TRUE(result.finite);
  }
}

TEST(ResolveStep, WithANormAndCoefficientOutsideFloat64KeepsTheFactor) {
  const StepResult result = ResolveStep(TotalsOf({0x1p1023, 0x1p1023, 0x1p1023, 0x1p1023}), nullptr,
                                        {.max_norm = 0x3p-1000, .epsilon = 0});
  EXPECT_EQ(result.norm, kInfinity);
  EXPECT_EQ(result.coefficient, 0);
  EXPECT_TRUE(result.finite && result.clipped);
  EXPECT_EQ(result.factor, (Factor{1.5, -2023}));
}

TEST(ResolveStep, WithAFactorBeyondAnyUseClampsItsExponent) {
  const LossTotals loss = LossOf(0, kLargest, 1);
  const StepSettings settings{.max_norm = kSmallest, .loss_scale = kLargest};
  EXPECT_EQ(ResolveStep(TotalsOf({1}), &loss, settings).factor.exponent, -Factor::kMaxExponent);
}

TEST(ResolveStep, WithAFactorThatRoundsUpToAPowerOfTwoKeepsItsMantissaBelowTwo) {
  LossTotals loss = LossOf(0, 1, 1);
  loss.Add(0, 0x1p-60, 1);
  EXPECT_TRUE(ResolveStep({}, &loss, {}).factor.is_one());
}

TEST(ResolveStep, OnRandomTotalsIsWithinAboutHalfAnUlpOfExactArithmetic) {
  Random random;
  for (int trial = 0; trial < 1000; ++trial) {
    const int range = trial % 2 == 0 ? 10 : 500;
    const auto any = [&] { return random.Double(1023 - range, 1023 + range); };
    const StepSettings settings{.max_norm = std::abs(any()),
                                .epsilon = random.OneIn(2) ? 0 : std::abs(any()),
                                .loss_scale = std::abs(any()),
                                .loss_replicas = random.Between(1, 5)};
    GradientTotals gradients;
    LossTotals loss;
    Rational squares;
    Rational loss_sum;
    Rational weight;
    for (int rank = 0; rank < 4; ++rank) {
      const int replicas = random.Between(1, 6);
      const double values[] = {any(), any(), std::abs(any())};
      gradients.SquaresFor(replicas).AddSquare(values[0]);
      loss.Add(values[1], values[2], 0);
      squares += Rational(values[0]) * values[0] / replicas;
      loss_sum += Rational(values[1]) / settings.loss_replicas;
      weight += Rational(values[2]) / settings.loss_replicas;
    }
    const Rational divisor = weight * settings.loss_scale;
    const Rational norm = Sqrt(squares) / divisor;
    const Rational coefficient =
        std::min<Rational>(1, settings.max_norm.value_or(0) / (norm + settings.epsilon));

    SCOPED_TRACE(trial);
    const StepResult result = ResolveStep(gradients, &loss, settings);
    ASSERT_EQ(result.weight, Nearest(weight));
    ASSERT_EQ(result.loss_sum, Nearest(loss_sum));
    ASSERT_TRUE(WithinUlps(result.loss, loss_sum / weight, 0.51));
    ASSERT_TRUE(WithinUlps(result.norm, norm, 0.51));
    ASSERT_TRUE(WithinUlps(result.coefficient, coefficient, 0.51));
    ASSERT_EQ(result.clipped, coefficient < 1);
    ASSERT_TRUE(WithinUlps(result.factor.mantissa,
                           Scaled(coefficient / divisor, -result.factor.exponent), 0.51));
  }
}

TEST(CheckSettings, OfABadValueNamesAndQuotesIt) {
  EXPECT_EQ(CheckSettings({.max_norm = 0}), "max_norm is 0; it must be finite and positive");
  EXPECT_EQ(CheckSettings({.max_norm = kInfinity}),
            "max_norm is inf; it must be finite and positive");
  EXPECT_EQ(CheckSettings({.epsilon = -1e-6}),
            "epsilon is -1e-06; it must be finite and not negative");
  EXPECT_EQ(CheckSettings({.loss_scale = std::nan("")}),
            "loss_scale is nan; it must be finite and positive");
  EXPECT_EQ(CheckSettings({.loss_replicas = 0}),
            "loss_replicas is 0; it must be from 1 to the number of ranks");
  EXPECT_EQ(CheckSettings({.loss_replicas = 100000}),
            "loss_replicas is 100000; it must be from 1 to the number of ranks");
  EXPECT_EQ(CheckSettings({.replica_tolerance = -1}),
            "replica_tolerance is -1; it must be finite and not negative");
}

TEST(CheckSettings, OfValuesAtTheEdgeAcceptsThem) {
  EXPECT_EQ(CheckSettings({.max_norm = std::nullopt}), std::nullopt);
  EXPECT_EQ(CheckSettings({.max_norm = kSmallest, .epsilon = -0.0, .loss_scale = kLargest}),
            std::nullopt);
}

TEST(CheckLoss, RefusesOnlyANegativeOrNonFiniteWeightOrANegativeCount) {
  EXPECT_EQ(CheckLoss(-0.0, 0), std::nullopt);
  EXPECT_EQ(CheckLoss(-kSmallest, 0), "weight is -5e-324; it must be finite and not negative");
  EXPECT_EQ(CheckLoss(kInfinity, 0), "weight is inf; it must be finite and not negative");
  EXPECT_EQ(CheckLoss(1, -2), "count is -2; it must not be negative");
}

TEST(CheckTotals, OfCountsPastSixtyFourBitsAcceptsThemOnlyIfTheirShareFits) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  LossTotals loss = LossOf(0, 1, kMost);
  loss.Add(0, 1, kMost);
  EXPECT_EQ(CheckTotals(loss, 1), "the counts total more than 2^63 - 1");
  EXPECT_EQ(CheckTotals(loss, 2), std::nullopt);
  EXPECT_EQ(ResolveStep({}, &loss, {.loss_replicas = 2}).count, kMost);
}

TEST(CheckTotals, OfACountThatReplicasDoNotDivideQuotesIt) {
  const auto problem = [](int64_t count) {
    return CheckTotals(LossOf(0, 1, count), 3).value_or("");
  };
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "total 7, which loss_replicas=3 does not", problem(7));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "total 1000000,", problem(1000000));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "total 9007199254740995,", problem(9007199254740995));
}

}  // namespace
}  // namespace gradcoord::test
