// The queued passes, and one process's clip on them.

#include <cmath>
#include <cstring>

#include "cuda/busy_stream.h"
#include "gradcoord/worker/lone_step.h"
#include "worker/tensors.h"

namespace gradcoord::test {
namespace {

using emulation::TakeCounts;

bool SameBits(const Floats& a, const Floats& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

// The same bytes as elements of another type.
TensorView As(DType dtype, TensorView view) {
  view.size = static_cast<int64_t>(view.bytes() / ElementBytes(dtype));
  view.dtype = dtype;
  return view;
}

TEST(QueuedClip, ReturnsWhileTheStreamIsBusyAndGivesTheCpusBits) {
  const BusyStream stream(1);
  LoneStep step(1);
  for (const double limit : {2.0, 1e30}) {
    // With the exponents' top bits clear, these are finite in every type.
    std::vector<Floats> expected;
    std::vector<GpuFloats> tensors;
    std::vector<Gradient> plain;
    std::vector<Gradient> given;
    for (const DType dtype :
         {DType::kFloat32, DType::kBFloat16, DType::kFloat64, DType::kFloat16, DType::kFloat32}) {
      Floats& values = expected.emplace_back(Normal(expected.size() * 700 + 2, expected.size()));
      for (float& value : values) {
        value = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0xbfffbfff);
      }
      plain.push_back({"", As(dtype, ViewOf(values))});
      given.push_back({"", As(dtype, tensors.emplace_back(stream.Put(values)).view())});
    }
    given.push_back({"empty"});
    const StepResult result = Must(LoneStep(1).Clip(plain, {.max_norm = limit}));
    EXPECT_EQ(result.clipped, limit == 2);

    stream.Hold();
    TakeCounts();
    ASSERT_TRUE(Must(step.ClipAsync(given, {.max_norm = limit}, stream.scalars())));
    EXPECT_EQ(TakeCounts().waits, 0);
    EXPECT_FALSE(stream.IsIdle());
    ASSERT_TRUE(stream.RunsDry());
    EXPECT_EQ(stream.ReadScalars().norm, result.norm);
    EXPECT_TRUE(stream.ReadScalars().ok);
    for (size_t i = 0; i < tensors.size(); ++i) {
      EXPECT_TRUE(SameBits(Download(tensors[i].view()), expected[i])) << i;
    }
  }
}

TEST(QueuedClip, KeepsItsTablesWhileTheTensorsStayTheSame) {
  const BusyStream stream;
  const GpuFloats first = stream.Put({3, 4});
  const GpuFloats second = stream.Put({5, 12});
  LoneStep step(1);
  const auto run = [&](const GpuFloats& tensor) {
    const Gradient gradient{"w", tensor.view()};
    TakeCounts();
    EXPECT_TRUE(Must(step.ClipAsync({&gradient, 1}, {.max_norm = 100}, stream.scalars())));
    const emulation::Counts counts = TakeCounts();
    return std::tuple(counts.allocations > 0, counts.uploads, stream.ReadScalars().norm);
  };
  EXPECT_EQ(run(first), std::tuple(true, 1, 5));
  EXPECT_EQ(run(first), std::tuple(false, 0, 5));
  EXPECT_EQ(run(second), std::tuple(false, 1, 13));
  EXPECT_EQ(run(first), std::tuple(false, 1, 5));
}

TEST(QueuedClip, HostMayRunManyClipsAheadAndThenWaitsForTheOldest) {
  auto* const stream = NewStream(0);  // It runs only when it is waited for.
  const GpuFloats tensor({0x3p40, 0x4p40}, 0, stream);
  const GpuFloats scalars(Floats(8), 0, stream);
  const Gradient gradient{"w", tensor.view()};
  LoneStep step(1);
  for (int i = 1; i <= 40; ++i) {
    TakeCounts();
    const StepSettings settings{.max_norm = std::ldexp(5, 40 - i), .epsilon = 0};
    ASSERT_TRUE(Must(step.ClipAsync({&gradient, 1}, settings, scalars.view())));
    EXPECT_EQ(TakeCounts().waits, i <= 32 ? 0 : 1) << i;
  }
  EXPECT_EQ(Download(tensor.view()), (Floats{3, 4}));
}

TEST(QueuedClip, WithNoMemoryToRunAheadItWaitsForTheLastClip) {
  auto* const stream = NewStream(0);
  const GpuFloats scalars(Floats(8), 0, stream);
  ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
  int survived = 0;
  for (int passing = 0; passing < 8; ++passing) {
    const GpuFloats tensor({12, 16}, 0, stream);
    const Gradient gradient{"w", tensor.view()};
    LoneStep step(1);
    const auto run = [&](double limit) {
      return step.ClipAsync({&gradient, 1}, {.max_norm = limit, .epsilon = 0}, scalars.view());
    };
    ASSERT_TRUE(Must(run(10)));
    emulation::FailAfter(passing, cudaErrorMemoryAllocation);
    if (!run(5).ok()) continue;
    ++survived;
    EXPECT_EQ(Download(tensor.view()), (Floats{3, 4}));
  }
  EXPECT_EQ(survived, 3);  // The event, the pinned memory and the device's.
}

TEST(QueuedClip, NormThatIsNotFiniteSpreadsAsInTorch) {
  const BusyStream stream;
  for (const float bad : {NAN, INFINITY}) {
    const GpuFloats tensor = stream.Put({-2, bad});
    const Gradient gradient{"w", tensor.view()};
    ASSERT_TRUE(Must(LoneStep(1).ClipAsync({&gradient, 1}, {}, stream.scalars())));
    const Floats values = Download(tensor.view());
    EXPECT_TRUE(std::isnan(bad) ? std::isnan(values[0]) : values[0] == 0);
    EXPECT_TRUE(std::isnan(values[1]));
    EXPECT_EQ(std::fpclassify(stream.ReadScalars().norm), std::fpclassify(bad));
    EXPECT_FALSE(stream.ReadScalars().ok);
  }
}

TEST(QueuedClip, GraphReplaysOnNewValuesAlsoAfterTheStepIsGone) {
  const BusyStream stream;
  const GpuFloats tensor = stream.Put({30, 40});
  const Gradient gradient{"w", tensor.view()};
  emulation::Graph graph;
  {
    LoneStep step(1);
    emulation::SetCapturing(stream.handle(), true);
    const auto queued =
        step.ClipAsync({&gradient, 1}, {.max_norm = 5, .epsilon = 0}, stream.scalars());
    graph = emulation::SetCapturing(stream.handle(), false);
    ASSERT_TRUE(Must(queued));
    EXPECT_EQ(Download(tensor.view()), (Floats{30, 40}));
  }
  for (const Floats& values : {Floats{30, 40}, Floats{0, 2}, Floats{-8, 6}}) {
    Require(Gpu()->CopyFromHost(values.data(), tensor.view()));
    emulation::Replay(graph, stream.handle());
    const float norm = std::hypot(values[0], values[1]);
    const float divisor = std::max(norm / 5, 1.0F);
    EXPECT_EQ(stream.ReadScalars().norm, norm);
    EXPECT_EQ(Download(tensor.view()), (Floats{values[0] / divisor, values[1] / divisor}));
  }
}

TEST(QueuedClip, WhatItCannotQueueIsLeftUntouched) {
  const BusyStream stream;
  const GpuFloats here = stream.Put({30, 40});
  const GpuFloats elsewhere({1});
  Floats on_cpu{1};
  LoneStep step(1);
  for (const TensorView& other : {elsewhere.view(), ViewOf(on_cpu)}) {
    const Gradient gradients[] = {{"a", here.view()}, {"b", other}};
    EXPECT_FALSE(Must(step.ClipAsync(gradients, {}, stream.scalars())));
  }
  const Gradient twice[] = {{"a", here.view()}, {"b", here.view()}};
  EXPECT_TRUE(Fails(step.ClipAsync(twice, {}, stream.scalars()).status(), ErrorKind::kArgument,
                    {"overlap in memory"}));
  EXPECT_TRUE(
      Fails(step.ClipAsync({twice, 1}, {}, here.view()).status(), ErrorKind::kArgument, {"32"}));
  EXPECT_EQ(Download(here.view()), (Floats{30, 40}));
}

TEST(QueuedClip, FailureOfAnyRuntimeCallLeavesNoStreamWaitingAndTheNextClipWorks) {
  const BusyStream stream;
  const GpuFloats tensor = stream.Put({3, 4});
  const Gradient gradient{"w", tensor.view()};
  const auto run = [&](LoneStep& step) {
    return step.ClipAsync({&gradient, 1}, {.max_norm = 10}, stream.scalars()).status();
  };
  ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
  LoneStep first(1);
  TakeCounts();
  ASSERT_TRUE(IsOk(run(first)));
  const int calls = TakeCounts().calls;
  for (int passing = 1; passing < calls; ++passing) {
    LoneStep step(1);
    emulation::FailAfter(passing, cudaErrorLaunchFailure);
    ASSERT_TRUE(Fails(run(step), ErrorKind::kArgument, {" failed on cuda:"})) << passing;
    ASSERT_TRUE(IsOk(run(step))) << passing;
    ASSERT_TRUE(stream.RunsDry()) << passing;
    ASSERT_EQ(stream.ReadScalars().norm, 5) << passing;
  }
}

// A signalling NaN does not survive a product, even with one.
TEST(QueuedPasses, FactorOfOneWritesOnlyPaddingAndSeparateTargets) {
  const BusyStream stream;
  const auto signalling = std::bit_cast<float>(0x7f800001);
  const GpuFloats whole = stream.Put(Floats(3000, signalling));
  const GpuFloats padded = stream.Put({1, 2, 3});
  const GpuFloats source = stream.Put({4, 5});
  const GpuFloats target = stream.Put({9, 9, 9});
  const kernels::ScaleTask tasks[] = {{whole.view(), whole.view()},
                                      {kernels::Part(padded.view(), 0, 2), padded.view()},
                                      {source.view(), target.view()}};
  const auto gpu = Gpu();
  std::shared_ptr<kernels::QueuedPasses> passes;
  Require(
      gpu->QueueRead({.place = {{DeviceType::kCuda}, stream.handle()}, .tasks = tasks}, passes));
  Require(passes->QueueWrite());
  ASSERT_TRUE(Eventually([&] { return passes->has_read(); }));
  EXPECT_FALSE(stream.IsIdle());
  passes->Answer({});
  EXPECT_TRUE(SameBits(Download(whole.view()), Floats(3000, signalling)));
  EXPECT_EQ(Download(padded.view()), (Floats{1, 2, 0}));
  EXPECT_EQ(Download(target.view()), (Floats{4, 5, 0}));
}

}  // namespace
}  // namespace gradcoord::test
