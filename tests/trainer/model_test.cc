#include "model/model.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "model/adamw.h"
#include "model/random.h"

namespace gradcoord::trainer {
namespace {

constexpr ModelShape kTiny = {.context = 3, .width = 2, .hidden = 5};

using Batch = std::vector<std::string_view>;

// Unlike the starting values, these have biases and reach the curved part of tanh.
std::vector<double> RandomValues(int64_t size) {
  Random random(3, Purpose::kParameters, 0);
  std::vector<double> values(size);
  for (double& value : values) value = random.Signed();
  return values;
}

TEST(Model, GradientMatchesFiniteDifferencesInEveryElement) {
  Model<double> model(kTiny);
  const Batch batch = {"banana", "\xff"};
  std::vector<double> values = RandomValues(model.size());
  std::vector<double> gradient(model.size());
  model.Backpropagate(batch, values, gradient);

  std::vector<double> unused(model.size());
  const auto loss_at = [&](int64_t index, double shift) {
    std::vector<double> shifted = values;
    shifted[index] += shift;
    return model.Backpropagate(batch, shifted, unused).sum.ToDouble();
  };
  int64_t offset = 0;
  for (const Shard& parameter : model.parameters()) {
    double largest = 0;
    for (int64_t i = offset; i < offset + TotalElements(parameter); ++i) {
      const double slope = (loss_at(i, 1e-5) - loss_at(i, -1e-5)) / 2e-5;
      ASSERT_NEAR(gradient[i], slope, 1e-7) << parameter.name << " " << i - offset;
      largest = std::max(largest, std::abs(slope));
    }
    EXPECT_GT(largest, 0.01) << parameter.name;
    offset += TotalElements(parameter);
  }
}

TEST(Model, BatchOfSeveralBlocksIsTheSumOfItsDocuments) {
  Model<double> model(kTiny);
  std::string text;
  for (int i = 0; i < 1100; ++i) text += static_cast<char>('a' + i * i % 23);
  const std::string_view all = text;
  const Batch documents = {all.substr(0, 256), all.substr(1024), all.substr(256, 256),
                           all.substr(512, 256), all.substr(768, 256)};
  const std::vector<double> values = RandomValues(model.size());

  std::vector<double> together(model.size());
  const double loss = model.Backpropagate(documents, values, together).sum.ToDouble();
  std::vector<double> apart(model.size());
  double loss_apart = model.Backpropagate({}, values, apart).sum.ToDouble();
  for (const std::string_view document : documents) {
    loss_apart += model.Backpropagate(Batch{document}, values, apart).sum.ToDouble();
  }
  EXPECT_NEAR(loss, loss_apart, 1e-9);
  for (size_t i = 0; i < apart.size(); ++i) ASSERT_NEAR(together[i], apart[i], 1e-9) << i;
}

TEST(Model, InFloat32FollowsFloat64) {
  Model<float> narrow;
  Model<double> wide;
  const Batch batch = {"the quick brown fox"};
  std::vector<float> narrow_gradient(narrow.size());
  std::vector<double> wide_gradient(wide.size());
  EXPECT_NEAR(narrow.Backpropagate(batch, narrow.InitialValues(5), narrow_gradient).sum.ToDouble(),
              wide.Backpropagate(batch, wide.InitialValues(5), wide_gradient).sum.ToDouble(), 1e-4);
  for (int64_t i = 0; i < wide.size(); ++i) {
    ASSERT_NEAR(narrow_gradient[i], wide_gradient[i], 1e-5) << i;
  }
}

TEST(Model, WithZeroParametersLosesTheLogOfTheVocabularyOnEachTarget) {
  Model<double> model(kTiny);
  const std::vector<double> zeros(model.size());
  std::vector<double> gradient(model.size());
  EXPECT_NEAR(model.Backpropagate(Batch{"abc"}, zeros, gradient).sum.ToDouble(), 4 * std::log(257),
              1e-12);
}

TEST(Model, WithOnlyABiasScoresEachByteAndEachEndButNoStart) {
  Model<double> model(kTiny);
  std::vector<double> values(model.size());
  const int64_t bias = model.size() - kVocabulary;
  values[bias + kBoundary] = std::log(256);  // An end has probability 1/2, and a byte 1/512.
  std::vector<double> gradient(model.size());
  const LossTotals loss = model.Backpropagate(Batch{"abc", "d"}, values, gradient);
  EXPECT_EQ(loss.weight.ToDouble(), 6);
  EXPECT_TRUE(loss.count == 6);
  const double spread = (256 * std::log(512) + std::log(2)) / 257;
  EXPECT_NEAR(loss.sum.ToDouble(), 0.99 * (4 * std::log(512) + 2 * std::log(2)) + 6 * 0.01 * spread,
              1e-12);
}

TEST(AdamW, TwoUpdatesMatchTheFormula) {
  TrainingState state = {.arrays = {{{2, 4}, {0, 0}, {0, 0}}}};
  const std::vector<float>& values = state.values();
  AdamWUpdate(state, std::vector<float>{0.003, 0}, 0.5);
  const double first = 2 - 0.5 * (0.003 / (0.003 + 5e-4) + 0.01 * 2);
  EXPECT_FLOAT_EQ(values[0], first);
  EXPECT_FLOAT_EQ(values[1], 4 * 0.995);

  // The moments are now 7e-5 and 1.291e-7, and their corrections 0.19 and 0.0199.
  AdamWUpdate(state, std::vector<float>{-0.002, 0}, 0.5);
  EXPECT_FLOAT_EQ(values[0],
                  first * 0.995 - 0.5 * 7e-5 / 0.19 / (std::sqrt(1.291e-7 / 0.0199) + 5e-4));
  EXPECT_FLOAT_EQ(values[1], 4 * 0.995 * 0.995);
}

TEST(ScheduledRate, RisesForTenStepsThenFalls) {
  EXPECT_DOUBLE_EQ(ScheduledRate(2, 1), 0.2);
  EXPECT_DOUBLE_EQ(ScheduledRate(2, 10), 2);
  EXPECT_DOUBLE_EQ(ScheduledRate(2, 40), 1);
}

}  // namespace
}  // namespace gradcoord::trainer
