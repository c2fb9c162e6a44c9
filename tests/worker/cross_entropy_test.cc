#include "gradcoord/worker/cross_entropy.h"

#include <cmath>
#include <numeric>
#include <random>

#include "worker/cluster.h"

namespace gradcoord::test {
namespace {

using Doubles = std::vector<double>;
using Labels = std::vector<int64_t>;

constexpr int kWidth = 3;
constexpr int kClasses = 5;

template <typename Real>
struct Tensors {
  Tensors(size_t positions, double scale)
      : hidden(positions * kWidth), weight(kClasses * kWidth), bias(kClasses) {
    std::mt19937 random(7);
    for (std::vector<Real>* tensor : {&weight, &bias, &hidden}) {
      for (Real& value : *tensor) value = scale * (static_cast<double>(random() % 2048) / 1024 - 1);
    }
  }

  Head<Real> View() const { return {hidden, weight, bias, kWidth}; }
  HeadGradients<Real> Gradients() { return {hidden, weight, bias}; }

  std::vector<Real> hidden, weight, bias;
};

Doubles Copy(const TensorView& view) {
  const auto* data = static_cast<const double*>(view.data);
  return {data, data + view.size};
}

std::vector<int> Scored(const Targets& targets) {
  const Tensors<double> tensors(targets.labels.size(), 1);
  CausalCrossEntropy<double> loss;
  const MaskView valid = Must(loss.Forward(tensors.View(), targets)).valid.value_or(MaskView());
  std::vector<int> positions;
  for (int i = 0; i < valid.size; ++i) {
    if (valid.data[i] != 0) positions.push_back(i);
  }
  return positions;
}

// Every feature at once, on three documents and two empty ones.
struct Everything {
  Targets View(bool shift) const {
    return {.labels = labels,
            .document_lengths = lengths,
            .shift = shift,
            .valid = valid,
            .sample_weights = samples,
            .class_weights = classes,
            .smoothing = 0.2};
  }

  Labels labels = {1, 4, 0, -100, 2, 3, 3, 1, 0, 2};
  Labels lengths = {0, 5, 1, 0, 4};
  std::vector<uint8_t> valid = {1, 1, 1, 1, 1, 1, 1, 1, 0, 1};
  Doubles samples = {1, 0.5, 2, 1, 0.25, 1, 3, 1.5, 1, 0.75};
  Doubles classes = {1, 0, 2, 0.5, 1.5};
};

TEST(CausalCrossEntropy, FiveShiftedLabelsWithALossOfTwoEachHaveAMeanOfTwoOverFourTokens) {
  const Doubles hidden(5, 1);
  const Doubles weight = {0, std::log(std::exp(2) - 1)};
  const Labels labels(5, 0);
  CausalCrossEntropy<double> loss;
  const LossTotals totals =
      Must(ReduceTerms(Must(loss.Forward({hidden, weight, {}, 1}, {labels}))));
  const StepResult result = ResolveStep({}, &totals, {});
  EXPECT_NEAR(result.loss, 2, 1e-15);
  EXPECT_EQ(result.weight, 4);
  EXPECT_EQ(result.count, 4);
}

TEST(CausalCrossEntropy, NoTargetCrossesARowOrADocument) {
  const Labels labels(6, 1);
  EXPECT_EQ(Scored({.labels = labels, .row_length = 3}), (std::vector{0, 1, 3, 4}));
  EXPECT_EQ(Scored({.labels = labels, .document_lengths = Labels{0, 2, 1, 0, 3, 0}}),
            (std::vector{0, 3, 4}));
  EXPECT_EQ(Scored({.labels = labels, .row_length = 3, .shift = false}),
            (std::vector{0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(Scored({.document_lengths = Labels{0, 0}}), std::vector<int>{});
}

TEST(CausalCrossEntropy, IgnoredAndMaskedLabelsShiftAlike) {
  const std::vector<uint8_t> valid = {1, 1, 1, 0, 1};
  EXPECT_EQ(Scored({.labels = Labels{0, -100, 2, 999, 1}, .valid = valid}), (std::vector{1, 3}));
}

TEST(CausalCrossEntropy, LeftPaddingPredictsNothingAndAPromptDoes) {
  const std::vector<uint8_t> valid = {0, 0, 1, 1, 0, 1, 1, 1};
  const Labels labels = {0, 0, 1, 2, -100, -100, 3, 4};
  EXPECT_EQ(Scored({.labels = labels, .row_length = 4, .valid = valid}), (std::vector{2, 5, 6}));
  EXPECT_EQ(Scored({.labels = labels, .row_length = 4, .shift = false, .valid = valid}),
            (std::vector{2, 3, 6, 7}));
  EXPECT_EQ(Scored({.labels = Labels{1, 2, -100, 2, 0, 1, 2, 3}, .row_length = 4, .valid = valid}),
            (std::vector{2, 5, 6}));
  const Labels text = {1, 2, 3, 4, 0, 1, 2, 3};
  CausalCrossEntropy<double> loss;
  EXPECT_TRUE(
      Fails(loss.Forward(Tensors<double>(8, 1).View(), {.labels = text, .valid = valid}).status(),
            ErrorKind::kArgument, {"labels[2]", "padding or a prompt"}));
}

TEST(CausalCrossEntropy, ATermOfWeightZeroIsCountedAndAddsNothingWhateverItHolds) {
  const Labels labels = {0, 1, 999, 3};
  const Labels ignored = {0, -100, -100, 3};
  const Doubles samples = {2, 1, 0, 1};
  const Doubles classes = {1, 0, 2, 0.5, 1.5};
  Targets targets{.shift = false, .sample_weights = samples, .class_weights = classes};
  Tensors<double> tensors(4, 1);
  tensors.hidden[kWidth] = NAN;
  tensors.hidden[2 * kWidth] = INFINITY;
  CausalCrossEntropy<double> loss;
  const auto run = [&](const Labels& given, Tensors<double>& gradients) {
    targets.labels = given;
    return Must(
        ReduceTerms(Must(loss.Backward(tensors.View(), targets, 1, gradients.Gradients()))));
  };
  Tensors<double> actual(4, 0);
  Tensors<double> expected(4, 0);
  const LossTotals totals = run(labels, actual);
  EXPECT_EQ(totals.sum.ToDouble(), run(ignored, expected).sum.ToDouble());
  EXPECT_EQ(totals.count, 4);
  EXPECT_EQ(actual.hidden, expected.hidden);
  EXPECT_EQ(actual.weight, expected.weight);
  EXPECT_EQ(actual.bias, expected.bias);
}

TEST(CausalCrossEntropy, TermsFollowTheFormulaForWeightsAndSmoothing) {
  const Everything batch;
  const Tensors<double> tensors(10, 1);
  CausalCrossEntropy<double> loss(2);
  const LossTerms terms = Must(loss.Forward(tensors.View(), batch.View(true)));
  Doubles values(10);
  Doubles normalizers(10);
  for (const int t : {0, 1, 3, 6, 8}) {
    Doubles odds;
    for (int c = 0; c < kClasses; ++c) {
      const double* row = &tensors.hidden[t * kWidth];
      odds.push_back(std::exp(
          std::inner_product(row, row + kWidth, &tensors.weight[c * kWidth], tensors.bias[c])));
    }
    const double total = std::accumulate(odds.begin(), odds.end(), 0.0);
    const int64_t y = batch.labels[t + 1];
    values[t] = 0.8 * batch.classes[y] * -std::log(odds[y] / total);
    for (int c = 0; c < kClasses; ++c) {
      values[t] += 0.2 / kClasses * batch.classes[c] * -std::log(odds[c] / total);
    }
    values[t] *= batch.samples[t + 1];
    normalizers[t] = batch.classes[y] * batch.samples[t + 1];
  }
  for (int t = 0; t < 10; ++t) EXPECT_NEAR(Copy(terms.values)[t], values[t], 1e-13) << t;
  EXPECT_EQ(Copy(terms.normalizers.value_or(TensorView())), normalizers);
}

TEST(CausalCrossEntropy, BackwardMatchesFiniteDifferences) {
  const Everything batch;
  const Targets plain{.labels = batch.labels, .row_length = 5};
  for (const Targets& targets : {batch.View(true), batch.View(false), plain}) {
    for (const int chunk_rows : {1, 3, 100}) {
      CausalCrossEntropy<double> loss(chunk_rows);
      Tensors<double> tensors(10, 1);
      Tensors<double> gradients(10, 0);
      for (int i = 0; i < 2; ++i) {
        Must(loss.Backward(tensors.View(), targets, 0.5, gradients.Gradients()));
      }
      const auto sum_at = [&](double& value, double offset) {
        const double original = std::exchange(value, value + offset);
        const double sum =
            Must(ReduceTerms(Must(loss.Forward(tensors.View(), targets)))).sum.ToDouble();
        value = original;
        return sum;
      };
      for (const auto part :
           {&Tensors<double>::hidden, &Tensors<double>::weight, &Tensors<double>::bias}) {
        for (size_t i = 0; i < (tensors.*part).size(); ++i) {
          double& value = (tensors.*part)[i];
          EXPECT_NEAR((gradients.*part)[i], (sum_at(value, 1e-5) - sum_at(value, -1e-5)) / 2e-5,
                      1e-8);
        }
      }
    }
  }
}

TEST(CausalCrossEntropy, Float32FollowsFloat64AndNanAtPositionsWithoutATargetStaysOut) {
  const Everything batch;
  Tensors<float> narrow(10, 1);
  for (const int t : {2, 4, 5, 7, 9}) narrow.hidden[t * kWidth] = NAN;
  Tensors<float> actual(10, 0);
  Tensors<double> expected(10, 0);
  CausalCrossEntropy<float> narrow_loss(4);
  CausalCrossEntropy<double> wide_loss;
  const Doubles values = Copy(
      Must(narrow_loss.Backward(narrow.View(), batch.View(true), 1, actual.Gradients())).values);
  const Doubles wide_values =
      Copy(Must(wide_loss.Backward(Tensors<double>(10, 1).View(), batch.View(true), 1,
                                   expected.Gradients()))
               .values);
  for (size_t i = 0; i < values.size(); ++i) EXPECT_NEAR(values[i], wide_values[i], 1e-5);
  for (size_t i = 0; i < actual.hidden.size(); ++i) {
    EXPECT_NEAR(actual.hidden[i], expected.hidden[i], 1e-5);
  }
  for (size_t i = 0; i < actual.weight.size(); ++i) {
    EXPECT_NEAR(actual.weight[i], expected.weight[i], 1e-5);
  }
}

TEST(CausalCrossEntropy, HugeLogitsAndClassesThatAreRuledOutStayFinite) {
  const std::vector<float> hidden = {1};
  const std::vector<float> weight = {1e4, 2e4, 0};
  const std::vector<float> bias = {0, 0, -INFINITY};
  std::vector<float> gradient(3);
  CausalCrossEntropy<float> loss;
  const Labels labels = {0};
  const LossTerms terms = Must(loss.Backward(
      {hidden, weight, bias, 1}, {.labels = labels, .shift = false}, 1, {.bias = gradient}));
  EXPECT_EQ(Copy(terms.values), Doubles{1e4});
  EXPECT_EQ(gradient, (std::vector<float>{-1, 1, 0}));
}

TEST(CausalCrossEntropy, BadInputIsNamedAndWritesNothing) {
  const Tensors<double> tensors(4, 1);
  Tensors<double> gradients(4, 0);
  CausalCrossEntropy<double> loss(1);
  const auto refused = [&](const Targets& targets, const std::string& fact) {
    return Fails(loss.Backward(tensors.View(), targets, 1, gradients.Gradients()).status(),
                 ErrorKind::kArgument, {fact});
  };
  const Labels labels = {0, 1, 2, 3};
  EXPECT_TRUE(refused({Labels{0, 1, 2, 5}}, "labels[3] is 5"));
  EXPECT_TRUE(refused({Labels{0, 1, 2, -1}}, "labels[3] is -1"));
  EXPECT_TRUE(refused({Labels{0, 1, 2}}, "hidden has 12 elements; expected 9"));
  EXPECT_TRUE(refused({.labels = labels, .row_length = 3}, "row_length is 3"));
  EXPECT_TRUE(refused({.labels = labels, .document_lengths = Labels{1, 2}}, "total 3"));
  EXPECT_TRUE(refused({.labels = labels, .document_lengths = Labels{5, -1}}, "-1"));
  EXPECT_TRUE(refused({.labels = labels, .sample_weights = Doubles{1, 1, 1, -2}},
                      "sample_weights[3] is -2"));
  EXPECT_TRUE(refused({.labels = labels, .class_weights = Doubles{1}}, "class_weights has 1"));
  EXPECT_TRUE(refused({.labels = labels, .smoothing = NAN}, "smoothing is nan"));
  EXPECT_EQ(gradients.weight, Doubles(kClasses * kWidth));
}

}  // namespace
}  // namespace gradcoord::test
