// An accumulator that is alone in its process.

#include <cmath>
#include <future>
#include <stdexcept>

#include "worker/tensors.h"

namespace gradcoord::test {
namespace {

using Gradients = absl::StatusOr<std::span<const NamedTensor>>;

Accumulator Alone(const AccumulatorOptions& options, int64_t elements = 1) {
  return Must(Accumulator::Create({{"w", elements}}, options));
}

// The backward of loss_sum = slope * w.
struct Line {
  Gradients operator()(double seed) {
    seeds.push_back(seed);
    gradient[0] = static_cast<float>(seed * slope);
    tensor = {"w", ViewOf(gradient)};
    return std::span<const NamedTensor>(&tensor, 1);
  }

  double slope = 1;
  std::vector<double> seeds;
  Floats gradient = {0};
  NamedTensor tensor;
};

TEST(Accumulator, ByDefaultFourMicrobatchesAreDividedByTheirWeightAndClippedToOne) {
  Accumulator accumulator = Alone({}, 2);
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(Must(Feed(accumulator, {6, 8}, {1, 1, 1})));
  const WindowResult result = Finished(Feed(accumulator, {12, 16}, {7, 2, 2}));
  EXPECT_EQ(result.loss, 2);
  EXPECT_EQ(result.norm, 10);
  EXPECT_EQ(result.count, 5);
  EXPECT_EQ(result.microbatches, 4);
  EXPECT_NEAR(Elements(result)[0], 0.6, 1e-6);
  EXPECT_EQ(accumulator.stats().clips, 1);
  EXPECT_EQ(accumulator.microbatches(), 0);
}

TEST(Accumulator, SumsOfFourAndSixOverOneAndThreeTokensGiveTwoAndAHalf) {
  Accumulator accumulator = Alone(Unclipped(2));
  Must(Feed(accumulator, {4}, {4, 1}));
  const WindowResult result = Finished(Feed(accumulator, {6}, {6, 3}));
  EXPECT_EQ(result.loss, 2.5);
  EXPECT_EQ(Elements(result), Floats{2.5});
}

TEST(Accumulator, AFlushedHalfWindowIsDividedByTheStepsThatWereAdded) {
  Accumulator accumulator = Alone(Unclipped(4, Normalize::kSteps));
  Must(Feed(accumulator, {1}, {0, 9}));
  Must(Feed(accumulator, {1}, {0, 9}));
  const WindowResult result = Finished(accumulator.Flush());
  EXPECT_EQ(Elements(result), Floats{1});
  EXPECT_EQ(result.norm, 1);
  EXPECT_EQ(accumulator.stats().mean_norm, 1);
  EXPECT_FALSE(Must(accumulator.Flush()));
  EXPECT_EQ(accumulator.stats().updates, 1);
}

TEST(Accumulator, ClippingIsJudgedAfterNormalising) {
  Accumulator accumulator = Alone({.normalize = Normalize::kSteps});
  for (int i = 0; i < 3; ++i) Must(Feed(accumulator, {0.5}));
  const WindowResult result = Finished(Feed(accumulator, {0.5}));
  EXPECT_EQ(Elements(result), Floats{0.5});
  EXPECT_FALSE(result.clipped);
  EXPECT_EQ(accumulator.stats().clips, 0);
}

TEST(Accumulator, WithoutNormalisingOnlyTheLossScaleIsUndone) {
  AccumulatorOptions options = Unclipped(2, Normalize::kNone);
  options.settings.loss_scale = 8;
  Accumulator accumulator = Alone(options);
  Must(Feed(accumulator, {16}, {1, 0.25}));
  const WindowResult result = Finished(Feed(accumulator, {24}, {1, 0.25}));
  EXPECT_EQ(Elements(result), Floats{5});
  EXPECT_EQ(result.loss, 4);
}

TEST(Accumulator, ARefusedMicrobatchAddsNothingNotEvenItsFirstTensor) {
  Accumulator accumulator = Must(Accumulator::Create({{"a", 1}, {"b", 2}}, Unclipped(2)));
  Floats one = {1};
  Floats two = {1, 1};
  const NamedTensor a{"a", ViewOf(one)};
  const NamedTensor b{"b", ViewOf(two)};
  const auto step = [&](std::vector<NamedTensor> tensors, const LocalLoss& loss = {1, 1, 1}) {
    return accumulator.Step(tensors, loss);
  };
  const auto refused = [](const Stepped& stepped, const std::string& fact) {
    return Fails(stepped.status(), ErrorKind::kArgument, {fact});
  };
  Must(step({b, a}));
  EXPECT_TRUE(refused(step({a, {"b", ViewOf(one)}}), "\"b\" has 1 element; expected 2"));
  EXPECT_TRUE(refused(step({a}), "expected 2 tensors and got 1"));
  EXPECT_TRUE(refused(step({a, b, {"c", ViewOf(one)}}), "\"c\""));
  EXPECT_TRUE(refused(step({a, b, {"a"}}), "twice"));
  EXPECT_TRUE(refused(step({a, b}, {1, -1}), "weight is -1"));
  EXPECT_TRUE(refused(step({a, b}, {1, NAN}), "weight is nan"));
  EXPECT_TRUE(refused(step({a, b}, {1, 1, INT64_MAX}), "2^63"));

  const WindowResult result = Finished(accumulator.Flush());
  EXPECT_EQ(Elements(result), Floats{1});
  EXPECT_EQ(result.count, 1);
  EXPECT_EQ(accumulator.stats().microbatches, 1);
  EXPECT_TRUE(refused(accumulator.Step(result.gradients, {1, 1}), "own memory"));
}

TEST(Accumulator, Bfloat16GradientsOf257TokensWeigh257) {
  Accumulator accumulator = Alone(Unclipped(257));
  uint16_t one = 0x3f80;
  const NamedTensor tensor{"w", TensorView{&one, 1, DType::kBFloat16}};
  for (int i = 0; i < 256; ++i) Must(accumulator.Step({&tensor, 1}, {1, 1, 1}));
  const WindowResult result = Finished(accumulator.Step({&tensor, 1}, {1, 1, 1}));
  EXPECT_EQ(result.weight, 257);
  EXPECT_EQ(result.maximum, 257);
  EXPECT_EQ(result.norm, 1);
}

TEST(Accumulator, InFloat64KeepsWhatFloat32WouldLose) {
  AccumulatorOptions options = Unclipped(2, Normalize::kNone);
  options.dtype = DType::kFloat64;
  Accumulator accumulator = Alone(options);
  Must(Feed(accumulator, {0x1p30F}));
  EXPECT_EQ(Elements<double>(Finished(Feed(accumulator, {1}))), std::vector{0x1p30 + 1});
}

TEST(Accumulator, AWindowWithNanIsReportedAndPoisonsNeitherTheMeanNorTheNext) {
  Accumulator accumulator = Alone(Unclipped(1));
  Must(Feed(accumulator, {2}));
  const WindowResult bad = Finished(Feed(accumulator, {NAN}));
  EXPECT_FALSE(bad.finite);
  EXPECT_EQ(bad.nonfinite_partition, "w");
  EXPECT_EQ(Elements(Finished(Feed(accumulator, {4}))), Floats{4});
  const AccumulatorStats stats = accumulator.stats();
  EXPECT_EQ(stats.mean_norm, 3);
  EXPECT_EQ(stats.max_norm, 4);
  EXPECT_EQ(stats.updates, 3);
}

TEST(Accumulator, AMissingGradientStaysMissingAndTensorsMayShareABuffer) {
  Accumulator accumulator = Must(Accumulator::Create({{"a", 1}, {"b", 1}}, Unclipped(1)));
  Floats one = {1};
  Must(accumulator.Step(std::vector<NamedTensor>{{"a", ViewOf(one)}, {"b", ViewOf(one)}}, {1, 1}));
  const WindowResult result =
      Finished(accumulator.Step(std::vector<NamedTensor>{{"a"}, {"b", ViewOf(one)}}, {1, 1}));
  EXPECT_FALSE(result.gradients[0].values);
  EXPECT_EQ(result.norm, 1);

  const WindowResult weightless =
      Finished(accumulator.Step(std::vector<NamedTensor>{{"a"}, {"b", ViewOf(one)}}, {}));
  EXPECT_FALSE(weightless.gradients[0].values);
  EXPECT_EQ(Elements(weightless, 1), Floats{0});
}

TEST(Accumulator, AWeightlessMicrobatchIsCountedAndAddsNothing) {
  Accumulator accumulator = Alone(Unclipped(2, Normalize::kSteps));
  Must(Feed(accumulator, {NAN}, {NAN, 0}));
  const WindowResult result = Finished(Feed(accumulator, {3}, {3, 1}));
  EXPECT_EQ(Elements(result), Floats{1.5});
  EXPECT_EQ(result.loss, 3);

  Must(Feed(accumulator, {7}, {0, 0}));
  const WindowResult empty = Finished(accumulator.Flush());
  EXPECT_EQ(Elements(empty), Floats{0});
  EXPECT_EQ(empty.loss, 0);
}

TEST(Accumulator, ResetDiscardsTheWindow) {
  Accumulator accumulator = Alone(Unclipped(2));
  Must(Feed(accumulator, {100}, {100, 100}));
  accumulator.Reset();
  EXPECT_FALSE(Must(Feed(accumulator, {1})));
  EXPECT_EQ(Elements(Finished(accumulator.Flush())), Floats{1});
}

TEST(Accumulator, BadOptionsAreRefusedAtConstruction) {
  const auto refused = [](const AccumulatorOptions& options, const std::string& fact,
                          std::vector<TensorSpec> tensors = {{"w", 1}}) {
    return Fails(Accumulator::Create(std::move(tensors), options).status(), ErrorKind::kArgument,
                 {fact});
  };
  EXPECT_TRUE(refused({.steps = 0}, "steps is 0"));
  EXPECT_TRUE(refused({.settings = {.max_norm = 0}}, "max_norm is 0"));
  EXPECT_TRUE(refused({.settings = {.max_norm = -1}}, "max_norm is -1"));
  EXPECT_TRUE(refused({.settings = {.loss_scale = 0}}, "loss_scale is 0"));
  EXPECT_TRUE(refused({.dtype = DType::kFloat16}, "float16"));
  EXPECT_TRUE(refused({}, "negative", {{"w", -1}}));
  EXPECT_TRUE(refused({}, "twice", {{"w", 1}, {"w", 1}}));
}

TEST(BackwardSum, AppliesTheLossScaleOnceAndSkipsAWeightlessBatch) {
  AccumulatorOptions options = Unclipped(2);
  options.settings.loss_scale = 1024;
  Accumulator accumulator = Alone(options);
  Line line{.slope = 6};
  const BackwardResult skipped = Must(accumulator.BackwardSum({0, 0}, std::ref(line)));
  EXPECT_FALSE(skipped.ran || skipped.mean || skipped.window);

  const BackwardResult result = Must(accumulator.BackwardSum({12, 3}, std::ref(line)));
  EXPECT_EQ(line.seeds, std::vector{1024.0});
  EXPECT_TRUE(result.ran);
  EXPECT_EQ(result.loss_sum, 12);
  EXPECT_EQ(result.weight, 3);
  EXPECT_EQ(result.mean, 4);
  EXPECT_EQ(Elements(Finished(result.window)), Floats{2});

  Must(accumulator.BackwardSum({NAN, 0}, std::ref(line)));
  const WindowResult never_ran = Finished(accumulator.Flush());
  EXPECT_EQ(Elements(never_ran), Floats{0});
  EXPECT_EQ(never_ran.loss, 0);
}

TEST(BackwardSum, ABadWeightOrAFailedBackwardLeavesTheWindowUnchanged) {
  Accumulator accumulator = Alone(Unclipped(2));
  Line line;
  EXPECT_TRUE(Fails(accumulator.BackwardSum({1, -1}, std::ref(line)).status(), ErrorKind::kArgument,
                    {"-1"}));
  EXPECT_TRUE(line.seeds.empty());
  const auto fail = [](double) -> Gradients { return absl::InternalError("out of memory"); };
  EXPECT_EQ(accumulator.BackwardSum({1, 1}, fail).status(), absl::InternalError("out of memory"));
  const auto raise = [](double) -> Gradients { throw std::runtime_error("raised"); };
  EXPECT_THROW(accumulator.BackwardSum({1, 1}, raise).IgnoreError(), std::runtime_error);
  EXPECT_EQ(accumulator.stats().microbatches, 0);
  EXPECT_TRUE(Must(accumulator.BackwardSum({1, 1}, std::ref(line))).ran);
}

TEST(BackwardSumAsync, RunsBackwardOnlyOnceTheScalarsHaveArrived) {
  Accumulator accumulator = Alone(Unclipped(1));
  Line line{.slope = 3};
  std::promise<absl::StatusOr<LocalLoss>> read;
  PendingBackward pending = Must(accumulator.BackwardSumAsync(read.get_future(), std::ref(line)));
  EXPECT_FALSE(pending.ready());
  EXPECT_TRUE(Fails(Feed(accumulator, {1}).status(), ErrorKind::kArgument, {"in progress"}));
  EXPECT_TRUE(line.seeds.empty());

  std::vector<double> sum = {1 + 0x1p-40};
  Floats weight = {2};
  read.set_value(ReadLoss(ViewOf(sum), ViewOf(weight)));
  EXPECT_TRUE(pending.ready());
  const BackwardResult result = Must(pending.Finish());
  EXPECT_EQ(result.loss_sum, 1 + 0x1p-40);
  EXPECT_EQ(Elements(Finished(result.window)), Floats{1.5});
  EXPECT_TRUE(Fails(pending.Finish().status(), ErrorKind::kArgument, {"already"}));
}

TEST(BackwardSumAsync, AFailedOrAbandonedReadLeavesTheWindowUnchanged) {
  using Promise = std::promise<absl::StatusOr<LocalLoss>>;
  Accumulator accumulator = Alone(Unclipped(2));
  Must(Feed(accumulator, {5}));
  Line line;
  const auto start = [&](std::future<absl::StatusOr<LocalLoss>> read) {
    return Must(accumulator.BackwardSumAsync(std::move(read), std::ref(line)));
  };
  Promise failed;
  Floats two(2);
  failed.set_value(ReadLoss(ViewOf(two), ViewOf(two)));
  EXPECT_TRUE(
      Fails(start(failed.get_future()).Finish().status(), ErrorKind::kArgument, {"2 elements"}));
  auto broken = Promise().get_future();
  EXPECT_TRUE(
      Fails(start(std::move(broken)).Finish().status(), ErrorKind::kArgument, {"not be read"}));
  const auto deferred = [] { return absl::StatusOr<LocalLoss>(LocalLoss{1, 1}); };
  EXPECT_TRUE(start(std::async(std::launch::deferred, deferred)).ready());
  EXPECT_TRUE(line.seeds.empty());
  EXPECT_EQ(Elements(Finished(accumulator.Flush())), Floats{5});
}

}  // namespace
}  // namespace gradcoord::test
