// The worker library, with tensors on the CPU and on the emulated GPUs.

#include <cmath>
#include <random>

#include "cuda/gpu_tensor.h"
#include "emulation.h"
#include "gradcoord/worker/lone_step.h"
#include "worker/tensors.h"

namespace gradcoord::test {
namespace {

Floats Noise(size_t count, unsigned seed) {
  std::mt19937 random(seed);
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

Floats ValuesOf(const WindowResult& result, size_t tensor) {
  const TensorView view = result.gradients[tensor].values.value_or(TensorView());
  return view.device.type == DeviceType::kCpu ? Elements(result, tensor) : Download(view);
}

TEST(GpuStep, OverCpuAndGpuTensorsGivesTheBitsOfTheCpuAlone) {
  Cluster().Run(2, [](Job& job) {
    const int rank = job.rank();
    Layout layout = Must(job.Declare({{"sharded", {9999}, rank, 2},
                                      {"on_cpu", {60}, rank, 2},
                                      {.name = "copied", .shape = {70}, .replicas = 2}}));
    Floats sharded = Noise(5000, rank);  // Rank 1's last element is padding.
    Floats on_cpu = Noise(30, 2 + rank);
    Floats copied = Noise(70, 4);
    const GpuFloats gpu_sharded(sharded, rank, NewStream(rank));
    const GpuFloats gpu_copied(copied, 1 - rank);
    Floats beside = on_cpu;
    const Gradient plain[] = {
        {"sharded", ViewOf(sharded)}, {"on_cpu", ViewOf(on_cpu)}, {"copied", ViewOf(copied)}};
    const Gradient mixed[] = {
        {"sharded", gpu_sharded.view()}, {"on_cpu", ViewOf(beside)}, {"copied", gpu_copied.view()}};
    const StepResult expected = Must(layout.FinishStep(plain, {3, 7}));
    const StepResult result = Must(layout.FinishStep(mixed, {3, 7}));
    EXPECT_TRUE(result.clipped);
    EXPECT_EQ(result.norm, expected.norm);
    EXPECT_EQ(result.maximum, expected.maximum);
    EXPECT_EQ(Download(gpu_sharded.view()), sharded);
    EXPECT_EQ(beside, on_cpu);
    EXPECT_EQ(Download(gpu_copied.view()), copied);
  });
}

TEST(GpuStep, WithOneRanksGpuMissingFailsOnAllAndWritesNothing) {
  Cluster().Run(2, [](Job& job) {
    Layout layout = Must(job.Declare({{"w", {4}, job.rank(), 2}}));
    const GpuFloats values({30, 40});
    Gradient gradient{"w", values.view()};
    if (job.rank() == 1) gradient.values.device.index = 5;
    const absl::Status status = layout.Clip({&gradient, 1}).status();
    EXPECT_TRUE(Fails(status, ErrorKind::kArgument, {"there is no cuda:5"}));
    EXPECT_EQ(Blamed(status), std::vector{1});
    EXPECT_EQ(Download(values.view()), (Floats{30, 40}));
  });
}

TEST(GpuStep, AloneClipsBothKindsAndNamesTheOneThatIsNotFinite) {
  Floats on_cpu = {6};
  const GpuFloats on_gpu({8});
  const GpuFloats broken({1, NAN});
  const std::vector<Gradient> gradients = {
      {"a", ViewOf(on_cpu)}, {"b", on_gpu.view()}, {"c", broken.view()}};
  LoneStep step(1);
  EXPECT_EQ(Must(step.Clip(gradients)).nonfinite_partition, "c");
  EXPECT_EQ(Must(step.Clip(std::span(gradients).first(2), {.max_norm = 5, .epsilon = 0})).norm, 10);
  EXPECT_EQ(on_cpu, Floats{3});
  EXPECT_EQ(Download(on_gpu.view()), Floats{4});
}

TEST(GpuStep, WithOnlyCpuTensorsNeverCallsCuda) {
  Floats values = {3, 4};
  const Gradient gradient{"w", ViewOf(values)};
  emulation::TakeCounts();
  EXPECT_EQ(Must(LoneStep(1).Clip({&gradient, 1})).norm, 5);
  EXPECT_EQ(emulation::TakeCounts().calls, 0);
}

TEST(GpuLoss, TermsAreReducedAndTwoScalarsComeInOneTransfer) {
  const GpuFloats values({1e30F, 2.5, -1e30F});
  const GpuFloats weights({1, 2, 4});
  const LossTotals totals = Must(ReduceTerms({values.view(), weights.view()}));
  EXPECT_EQ(totals.sum.ToDouble(), 2.5);
  EXPECT_EQ(totals.weight.ToDouble(), 7);

  const GpuFloats loss_sum({12.5});
  const GpuFloats room({0, 0});
  TensorView weight = room.view();
  weight.size = 1;
  weight.dtype = DType::kFloat64;
  double tenth = 0.1;
  Require(Gpu()->CopyFromHost(&tenth, weight));
  emulation::TakeCounts();
  const LocalLoss loss = Must(ReadLoss(loss_sum.view(), weight));
  EXPECT_EQ(emulation::TakeCounts().readbacks, 1);
  EXPECT_EQ(loss.loss_sum, 12.5);
  EXPECT_EQ(loss.weight, 0.1);
  // Whoever takes the weight judges it, so that every rank can be told.
  for (float value : {-2.5F, 0x1p-149F, INFINITY, -INFINITY}) {
    const GpuFloats on_gpu({value});
    for (const TensorView& view : {on_gpu.view(), ViewOf({&value, 1})}) {
      const LocalLoss read = Must(ReadLoss(view, view));
      EXPECT_EQ(read.loss_sum, value);
      EXPECT_EQ(read.weight, value);
    }
  }
  EXPECT_TRUE(Fails(ReadLoss(loss_sum.view(), ViewOf({&tenth, 1})).status(), ErrorKind::kArgument,
                    {"`weight` is on cpu; expected cuda:0"}));
}

// "a" is on the CPU, and "b" on the second GPU.
Accumulator MixedAccumulator(int64_t steps) {
  const Place gpu{{DeviceType::kCuda, 1}, NewStream(1)};
  return Must(Accumulator::Create(
      {{"a", 5}, {"b", 3000}},
      {.steps = steps, .place = [=](std::string_view name) { return name == "b" ? gpu : Place{}; }},
      1));
}

Stepped FeedNoise(Accumulator& accumulator, unsigned seed, bool gpu) {
  Floats a = Noise(5, seed);
  Floats b = Noise(3000, 100 + seed);
  const GpuFloats on_gpu(b, 1);
  const NamedTensor tensors[] = {{"a", ViewOf(a)}, {"b", gpu ? on_gpu.view() : ViewOf(b)}};
  return accumulator.Step(tensors, {.weight = 2});
}

TEST(GpuAccumulator, SavedAndRestoredHalfWayGivesTheBitsOfTheCpuAlone) {
  const TemporaryFolder folder;
  Accumulator plain = Must(Accumulator::Create({{"a", 5}, {"b", 3000}}, {.steps = 3}, 1));
  Accumulator first = MixedAccumulator(3);
  for (const unsigned seed : {1, 2}) {
    EXPECT_FALSE(Must(FeedNoise(plain, seed, false)));
    EXPECT_FALSE(Must(FeedNoise(first, seed, true)));
  }
  ASSERT_TRUE(IsOk(first.Save(folder / "window")));
  Accumulator second = MixedAccumulator(3);
  ASSERT_TRUE(IsOk(second.Restore(folder / "window")));
  const WindowResult expected = Finished(FeedNoise(plain, 3, false));
  const WindowResult result = Finished(FeedNoise(second, 3, true));
  EXPECT_EQ(result.norm, expected.norm);
  for (const size_t i : {0, 1}) EXPECT_EQ(ValuesOf(result, i), Elements(expected, i));
}

TEST(GpuAccumulator, GradientOnAnotherDeviceOrAFailedCallAddsNothing) {
  Accumulator accumulator = MixedAccumulator(1);
  const double norm = Finished(FeedNoise(accumulator, 1, true)).norm;
  EXPECT_TRUE(Fails(FeedNoise(accumulator, 2, false).status(), ErrorKind::kArgument,
                    {"\"b\" is on cpu, and the accumulator keeps its sums on cuda:1"}));
  Floats a(5);
  const GpuFloats b(Floats(3000), 1);
  const NamedTensor tensors[] = {{"a", ViewOf(a)}, {"b", b.view()}};
  emulation::FailAfter(0, cudaErrorLaunchFailure);
  EXPECT_TRUE(Fails(accumulator.Step(tensors, {.weight = 1}).status(), ErrorKind::kArgument,
                    {"failed on cuda:1"}));
  EXPECT_EQ(Finished(FeedNoise(accumulator, 1, true)).norm, norm);
}

TEST(GpuAccumulator, BoundToALayoutHandsItsReductionTheGpusBuffers) {
  Cluster().Run(1, [](Job& job) {
    const Layout layout = Must(job.Declare({{"w", {2}}}));
    const Place place{{DeviceType::kCuda, 1}, NewStream(1)};
    const auto gpu = Gpu();
    const auto copy = [&](std::span<const TensorView> local, std::span<const TensorView> shards) {
      EXPECT_EQ(shards[0].stream, place.stream);
      const kernels::AddTask task{local[0], shards[0], true};
      Require(gpu->Add({&task, 1}));
      return absl::OkStatus();
    };
    AccumulatorOptions options = Unclipped(2);
    options.place = [&](std::string_view) { return place; };
    const GpuFloats values({6, 8}, 1);
    const NamedTensor tensor{"w", values.view()};
    for (const bool sync_on_last : {true, false}) {
      Accumulator accumulator =
          Must(Accumulator::Create(layout, options, TensorReduction{{}, copy, sync_on_last}));
      EXPECT_FALSE(Must(accumulator.Step({&tensor, 1}, {.weight = 1})));
      const WindowResult result = Finished(accumulator.Step({&tensor, 1}, {.weight = 3}));
      EXPECT_EQ(result.norm, 5);
      EXPECT_EQ(ValuesOf(result, 0), (Floats{3, 4}));
    }
  });
}

TEST(GpuAccumulator, FollowingItsGradientsTakesARestoredWindowAlongAndThenStays) {
  const TemporaryFolder folder;
  Accumulator plain = Must(Accumulator::Create({{"a", 5}, {"b", 3000}}, {.steps = 2}, 1));
  EXPECT_FALSE(Must(FeedNoise(plain, 1, false)));
  ASSERT_TRUE(IsOk(plain.Save(folder / "window")));
  Accumulator following =
      Must(Accumulator::Create({{"a", 5}, {"b", 3000}}, {.steps = 2, .follow_gradients = true}, 1));
  ASSERT_TRUE(IsOk(following.Restore(folder / "window")));
  EXPECT_TRUE(following.gpu_places().empty());

  const WindowResult expected = Finished(FeedNoise(plain, 2, false));
  const WindowResult result = Finished(FeedNoise(following, 2, true));
  for (const size_t i : {0, 1}) EXPECT_EQ(ValuesOf(result, i), Elements(expected, i));
  ASSERT_EQ(following.gpu_places().size(), 1);
  EXPECT_EQ(DeviceName(following.gpu_places()[0].device), "cuda:1");
  EXPECT_TRUE(Fails(FeedNoise(following, 3, false).status(), ErrorKind::kArgument,
                    {"\"b\" is on cpu, and the accumulator keeps its sums on cuda:1"}));
}

TEST(GpuAccumulator, HeldResultOutlivesAMoveAndAFailedMoveChangesNothing) {
  AccumulatorOptions options = Unclipped(1);
  options.follow_gradients = true;
  Accumulator accumulator = Must(Accumulator::Create({{"a", 2}, {"b", 2}}, options, 1));
  Floats a{3, 4};
  const GpuFloats b({6, 8});
  NamedTensor tensors[] = {{"a", ViewOf(a)}, {"b"}};
  const WindowResult first = Finished(accumulator.Step(tensors, {.weight = 1}));
  const TensorView old = first.gradients[0].values.value_or(TensorView());
  const std::shared_ptr<void> held = accumulator.Hold(old);

  tensors[1].values = b.view();
  emulation::FailAfter(0, cudaErrorMemoryAllocation);
  EXPECT_FALSE(accumulator.Step(tensors, {.weight = 2}).ok());
  EXPECT_TRUE(accumulator.gpu_places().empty());
  EXPECT_EQ(ValuesOf(Finished(accumulator.Step(tensors, {.weight = 2})), 1), (Floats{3, 4}));
  EXPECT_EQ(held.use_count(), 1);
  EXPECT_EQ(static_cast<const float*>(old.data)[1], 4);
}

TEST(GpuAccumulator, ShardsAndUnusedInputsFollowTheFirstGradient) {
  Cluster().Run(1, [](Job& job) {
    const Layout layout = Must(job.Declare({{"w", {2}}}));
    const auto gpu = Gpu();
    const auto copy = [&](std::span<const TensorView> local, std::span<const TensorView> shards) {
      EXPECT_EQ(DeviceName(local[0].device), "cuda:1");
      const kernels::AddTask task{local[1], shards[0], true};
      Require(gpu->Add({&task, 1}));
      return absl::OkStatus();
    };
    AccumulatorOptions options = Unclipped(1);
    options.follow_gradients = true;
    const GpuFloats values({3, 4}, 1);
    const NamedTensor tensors[] = {{"unused"}, {"whole", values.view()}};
    for (const bool sync_on_last : {true, false}) {
      const TensorReduction reduction{{{"unused", 1}, {"whole", 2}}, copy, sync_on_last};
      Accumulator accumulator = Must(Accumulator::Create(layout, options, reduction));
      EXPECT_EQ(ValuesOf(Finished(accumulator.Step(tensors, {.weight = 1})), 0), (Floats{3, 4}));
    }
  });
}

TEST(GpuAccumulator, TooLargeForTheCardIsRefused) {
  const AccumulatorOptions options{
      .place = [](std::string_view) { return Place{{DeviceType::kCuda}}; }};
  EXPECT_TRUE(Fails(Accumulator::Create({{"w", int64_t{1} << 40}}, options).status(),
                    ErrorKind::kArgument, {"cudaMalloc failed on cuda:0: out of memory"}));
}

}  // namespace
}  // namespace gradcoord::test
