// A layout's queued step, beside the blocking one.

#include <cmath>

#include "cuda/busy_stream.h"
#include "gradcoord/client/fetch_status.h"
#include "worker/tensors.h"

namespace gradcoord::test {
namespace {

using emulation::TakeCounts;

QueuedLoss Known(double loss_sum, double weight) { return {.microbatches = {{loss_sum, weight}}}; }

auto FieldsOf(const StepResult& r) {
  return std::tuple(r.norm, r.maximum, r.coefficient, r.clipped, r.finite, r.nonfinite_ranks,
                    r.nonfinite_partition, r.loss, r.loss_sum, r.weight, r.count, r.factor.mantissa,
                    r.factor.exponent, r.warning, r.vetoed_by);
}

TEST(QueuedStep, ReturnsWhileTheStreamIsBusyAndGivesTheBitsOfTheBlockingStep) {
  Cluster().Run(2, [](Job& job) {
    const int rank = job.rank();
    const BusyStream stream(rank);
    Layout layout = Must(job.Declare({{"sharded", {9999}, rank, 2},
                                      {"apart", {60}, rank, 2},
                                      {.name = "copied", .shape = {70}, .replicas = 2}}));
    for (const double weight : {7.0, 1e6, 0.0}) {
      Floats sharded = Normal(5000, rank);  // Rank 1's last element is padding.
      Floats apart = Normal(30, 2 + rank);
      Floats out(30, 9);
      Floats copied = Normal(70, 4);
      const std::vector<GpuFloats> own{stream.Put(sharded), stream.Put(apart), stream.Put(out),
                                       stream.Put(copied)};
      const Gradient plain[] = {{"sharded", ViewOf(sharded)},
                                {"apart", ViewOf(apart), ViewOf(out)},
                                {"copied", ViewOf(copied)}};
      const Gradient given[] = {{"sharded", own[0].view()},
                                {"apart", own[1].view(), own[2].view()},
                                {"copied", own[3].view()}};
      const StepResult expected = Must(layout.FinishStep(plain, {3 * weight, weight}));

      stream.Hold();
      const PendingStep pending = Must(layout.FinishStepAsync(given, Known(3 * weight, weight), {},
                                                              {.scalars = stream.scalars()}));
      EXPECT_FALSE(pending.ready());
      ASSERT_TRUE(stream.RunsDry());
      ASSERT_TRUE(Eventually([&] { return pending.ready(); }));
      EXPECT_EQ(FieldsOf(Must(pending.Wait())), FieldsOf(expected));
      const StepScalars scalars = stream.ReadScalars();
      EXPECT_EQ(std::tuple(scalars.norm, scalars.loss, scalars.ok, scalars.divisor),
                std::tuple(expected.norm, expected.loss, true, 1));
      EXPECT_EQ(Download(own[0].view()), sharded);
      EXPECT_EQ(Download(own[1].view()), apart);
      EXPECT_EQ(Download(own[2].view()), out);
      EXPECT_EQ(Download(own[3].view()), copied);
    }
  });
}

TEST(QueuedStep, OnACardThatDrivesADisplayLeavesNoKernelWaitingForTheRound) {
  emulation::SetDrivesDisplay(true);
  Cluster().Run(1, [](Job& job) {
    const BusyStream stream;
    const GpuFloats values = stream.Put({6, 8});
    const Gradient gradient{"w", values.view()};
    Layout layout = Must(job.Declare({{"w", {2}}}));
    TakeCounts();
    const PendingStep pending =
        Must(layout.FinishStepAsync({&gradient, 1}, Known(1, 2), {10}, {stream.scalars()}));
    EXPECT_TRUE(pending.ready());
    EXPECT_GT(TakeCounts().waits, 0);
    EXPECT_EQ(stream.ReadScalars().norm, 5);
    EXPECT_EQ(Download(values.view()), (Floats{3, 4}));
  });
  emulation::SetDrivesDisplay(false);
}

TEST(QueuedStep, KeepsItsNumberWhenTheHostHasGoneOnToTheNext) {
  Cluster().Run(1, [](Job& job) {
    const BusyStream stream;
    const GpuFloats values = stream.Put({3, 4});
    const Gradient gradient{"w", values.view()};
    Layout layout = Must(job.Declare({{"w", {2}}}));
    job.SetStep(500);
    for (const int64_t number : {500, 600, 601}) {
      stream.Hold();
      const PendingStep pending = Must(layout.FinishStepAsync({&gradient, 1}, Known(1, 1), {}));
      if (number == 500) job.SetStep(600);
      stream.Release();
      Must(pending.Wait());
      const auto status = Must(client::FetchStatus({.address = job.address(), .job = job.name()}));
      const auto& steps = status.jobs(0).history().steps();
      ASSERT_FALSE(steps.empty());
      EXPECT_EQ(steps.rbegin()->number(), number);
    }
  });
}

TEST(QueuedStep, WithAllChecksOnMakesNoWaitAndItsThreadCallsNoCuda) {
  Cluster().Run(1, [](Job& job) {
    const BusyStream stream;
    const GpuFloats values = stream.Put({3, 4});
    const Gradient gradient{"w", values.view()};
    Layout layout = Must(job.Declare({{"w", {2}}}));
    const std::shared_ptr<Balance> balance = Must(layout.CheckBalance({.period = 1}));
    for (int step = 0; step < 5; ++step) {
      if (step > 0) stream.Hold();  // The first makes the balance's table.
      TakeCounts();
      ASSERT_TRUE(IsOk(balance->Add("w", values.view())));
      const PendingStep pending = Must(layout.FinishStepAsync({&gradient, 1}, Known(1, 1), {10}));
      const emulation::Counts counts = TakeCounts();
      if (step > 0) {
        EXPECT_EQ(std::tuple(counts.waits, counts.allocations, counts.uploads),
                  std::tuple(0, 0, 0));
      }
      ASSERT_TRUE(stream.RunsDry());
      ASSERT_TRUE(Eventually([&] { return pending.ready(); }));
      EXPECT_EQ(TakeCounts().calls, 0);
      EXPECT_EQ(Must(pending.Wait()).norm, 5);
    }
  });
}

TEST(QueuedStep, ReadsItsLossOnTheDeviceAndChecksItThere) {
  Cluster().Run(1, [](Job& job) {
    const BusyStream stream;
    Layout layout = Must(job.Declare({{"w", {2}}}));
    const GpuFloats room = stream.Put(Floats(8));
    const auto* words = static_cast<const double*>(room.view().data);
    const QueuedLoss loss{
        .microbatches = {{words, words + 1, reinterpret_cast<const int64_t*>(words + 2)},
                         {std::nan(""), 0.0, int64_t{1}},
                         {2.0, 1.0}},
        .conditions = {{words + 3, 1, "the seed is {}"}}};
    // With a gradient on the CPU too it cannot be queued, and must give the same.
    for (const bool is_queued : {true, false}) {
      const auto step = [&](double weight, double seed) {
        const double numbers[] = {10, weight, std::bit_cast<double>(int64_t{1} << 60), seed};
        Require(Gpu()->CopyFromHost(numbers, room.view()));
        Floats on_cpu{3, 4};
        const GpuFloats values = stream.Put(on_cpu);
        const Gradient gradient{"w", is_queued ? values.view() : ViewOf(on_cpu)};
        return Must(layout.FinishStepAsync({&gradient, 1}, loss, {}, {stream.scalars()})).Wait();
      };
      const StepResult result = Must(step(3, 1));
      EXPECT_EQ(std::tuple(result.loss, result.norm, result.count),
                std::tuple(3, 1.25, (int64_t{1} << 60) + 1));
      EXPECT_EQ(stream.ReadScalars().loss, 3);
      EXPECT_TRUE(Fails(step(-3, 1).status(), ErrorKind::kArgument, {"weight is -3"}));
      EXPECT_TRUE(Fails(step(3, 0.25).status(), ErrorKind::kArgument, {"the seed is 0.25"}));
    }
  });
}

TEST(QueuedStep, OriginIsFoundInNumbersThatWereOnTheDevice) {
  Cluster().Run(1, [](Job& job) {
    const BusyStream stream;
    Layout layout = Must(job.Declare({{"w", {2}}}));
    const GpuFloats room = stream.Put(Floats(4));
    const auto* words = static_cast<const double*>(room.view().data);
    const auto origin = [&](double loss_sum, double largest) {
      const double numbers[] = {loss_sum, largest};
      Require(Gpu()->CopyFromHost(numbers, room.view()));
      const GpuFloats values = stream.Put({NAN, 4});
      const Gradient gradient{"w", values.view()};
      layout.origin_search()->Enter(5, 1, 2);
      const QueuedLoss loss{.microbatches = {{words, 1.0, int64_t{0}, 5}},
                            .activations = {{words + 1, 3, 1}}};
      const StepResult result = Must(Must(layout.FinishStepAsync({&gradient, 1}, loss)).Wait());
      const Origin found = result.origin.value_or(Origin());
      return std::pair(found.place, found.microbatch.value_or(-1));
    };
    EXPECT_EQ(origin(NAN, INFINITY), std::pair(Origin::Place::kActivations, int64_t{3}));
    EXPECT_EQ(origin(NAN, 1), std::pair(Origin::Place::kLoss, int64_t{5}));
    EXPECT_EQ(origin(1, 1), std::pair(Origin::Place::kAfterSum, int64_t{-1}));
  });
}

// Rank 1's copy is off by `share`. Returns the step's message, or its warning.
std::string CompareCopies(Job& job, bool is_queued, float share, ReplicaCheck check) {
  const BusyStream stream(job.rank());
  Layout layout = Must(job.Declare(
      {{.name = "a", .shape = {5000}, .replicas = 2}, {.name = "b", .shape = {9}, .replicas = 2}}));
  Floats a = Normal(5000, 1);
  for (size_t i = 0; i < a.size(); i += 2) a[i] *= 1 + share * static_cast<float>(job.rank());
  const GpuFloats first = stream.Put(a);
  const GpuFloats second = stream.Put(Normal(9, 2));
  const Gradient gradients[] = {{"a", first.view()}, {"b", second.view()}};
  const StepSettings settings{.max_norm = std::nullopt, .replica_check = check};
  const absl::StatusOr<StepResult> result = is_queued
                                                ? Must(layout.ClipAsync(gradients, settings)).Wait()
                                                : layout.Clip(gradients, settings);
  EXPECT_EQ(Download(first.view()), is_queued && !result.ok() ? Floats(5000) : a);
  return result.ok() ? result->warning : std::string(result.status().message());
}

TEST(QueuedStep, CopiesThatDifferGetTheirSecondPassAndTheBlockingStepsVerdict) {
  for (const auto& [share, check, is_reported] : {std::tuple(0.5F, ReplicaCheck::kError, true),
                                                  {0.5F, ReplicaCheck::kWarn, true},
                                                  {1e-4F, ReplicaCheck::kError, false}}) {
    std::string messages[2];
    for (const bool is_queued : {false, true}) {
      Cluster().Run(2, [&, off = share, how = check](Job& job) {
        const std::string message = CompareCopies(job, is_queued, off, how);
        if (job.rank() == 0) messages[is_queued ? 1 : 0] = message;
      });
    }
    EXPECT_EQ(messages[1], messages[0]);
    EXPECT_EQ(messages[1].find("\"a\"") != std::string::npos, is_reported) << messages[1];
  }
}

TEST(QueuedStep, BalanceIsJudgedWhileTheNextWindowIsAlreadyAdding) {
  Cluster().Run(1, [](Job& job) {
    const BusyStream stream;
    Layout layout = Must(job.Declare({{"w", {100}}}));
    const std::shared_ptr<Balance> balance = Must(layout.CheckBalance({.period = 1}));
    const auto queue = [&](const GpuFloats& values) {
      const Gradient gradient{"w", values.view()};
      return Must(layout.FinishStepAsync({&gradient, 1}, Known(1, 1), {std::nullopt}));
    };
    const GpuFloats first = stream.Put(Normal(100, 1));
    const GpuFloats second = stream.Put(Normal(100, 2));
    ASSERT_TRUE(IsOk(balance->Add("w", first.view())));
    stream.Hold();
    const PendingStep healthy = queue(first);
    ASSERT_TRUE(IsOk(balance->Add("w", second.view())));
    stream.Release();
    const PendingStep next = queue(second);
    EXPECT_TRUE(healthy.ready());
    ASSERT_TRUE(IsOk(balance->Add("w", first.view())));
    const PendingStep swapped = queue(second);
    EXPECT_TRUE(IsOk(healthy.Wait().status()) && IsOk(next.Wait().status()));
    EXPECT_TRUE(Fails(swapped.Wait().status(), ErrorKind::kBalance, {"\"w\""}));
    EXPECT_EQ(Download(second.view()), Floats(100));
  });
}

TEST(QueuedStep, ThatIsNotOkLeavesZerosAndTellsAFusedOptimizerOnEveryKindOfDevice) {
  Cluster().Run(2, [](Job& job) {
    const BusyStream stream(job.rank());
    Layout layout = Must(job.Declare({{"w", {4}, job.rank(), 2}}));
    const auto step = [&](Floats values, double weight) {
      const GpuFloats on_gpu = stream.Put(values);
      StepScalars scalars;
      const TensorView on_cpu{&scalars, 4, DType::kFloat64};
      const Gradient gradient{"w", job.rank() == 0 ? ViewOf(values) : on_gpu.view()};
      const PendingStep pending = Must(layout.FinishStepAsync(
          {&gradient, 1}, Known(1, weight), {std::nullopt},
          {.scalars = job.rank() == 0 ? on_cpu : stream.scalars(), .fused = true}));
      EXPECT_TRUE(job.rank() == 1 || pending.ready());
      const bool has_error = !pending.Wait().ok();
      if (job.rank() == 1)
        std::tie(values, scalars) = std::pair(Download(on_gpu.view()), stream.ReadScalars());
      EXPECT_EQ(scalars.no_update, scalars.ok && weight > 0 ? 0 : 1);
      return std::tuple(values, scalars.ok, scalars.divisor, scalars.found_inf, has_error);
    };
    EXPECT_EQ(step({3, 4}, 2), std::tuple(Floats{3, 4}, true, 4, 0, false));
    EXPECT_EQ(step({0x1p100, 0}, 0x1p199), std::tuple(Floats{0x1p-100, 0}, true, 1, 0, false));
    EXPECT_EQ(step({3, 4}, 0), std::tuple(Floats(2), true, 1, 0, false));
    EXPECT_EQ(step({3, job.rank() == 1 ? NAN : 4}, 2), std::tuple(Floats(2), false, 1, 1, false));
    EXPECT_EQ(step({3, 4}, job.rank() == 0 ? -1 : 2), std::tuple(Floats(2), false, 1, 1, true));
    const size_t length = 2 + job.rank();
    EXPECT_EQ(step(Floats(length, 1), 2), std::tuple(Floats(length), false, 1, 1, true));
  });
}

TEST(QueuedStep, ErrorThatARankDidNotAskForFailsItsNextStepOnAllRanks) {
  Cluster().Run(2, [](Job& job) {
    const BusyStream stream(job.rank());
    Layout layout = Must(job.Declare({{"w", {4}, job.rank(), 2}}));
    const GpuFloats values = stream.Put({3, 4});
    const Gradient gradient{"w", values.view()};
    const PendingStep failed = Must(layout.FinishStepAsync({&gradient, 1}, Known(1, -7)));
    if (job.rank() == 0) {
      EXPECT_FALSE(failed.Wait().ok());
    }
    EXPECT_TRUE(Fails(layout.Clip({&gradient, 1}).status(), ErrorKind::kArgument, {"-7"}));
    EXPECT_TRUE(IsOk(Must(layout.ClipAsync({&gradient, 1})).Wait().status()));
  });
}

TEST(QueuedStep, LaterRoundsAndOtherLayoutsKeepTheirOrder) {
  Cluster().Run(2, [](Job& job) {
    const BusyStream streams[] = {BusyStream(job.rank()), BusyStream(job.rank())};
    const GpuFloats values[] = {streams[0].Put({3}), streams[1].Put({4})};
    std::vector<Layout> layouts;
    std::vector<PendingStep> pending;
    for (const char* name : {"a", "b"})
      layouts.push_back(Must(job.Declare({{name, {2}, job.rank(), 2}})));
    streams[job.rank()].Hold();
    for (int i = 0; i < 2; ++i) {
      const Gradient gradient{layouts[i].shards()[0].name, values[i].view()};
      pending.push_back(Must(layouts[i].ClipAsync({&gradient, 1})));
    }
    streams[job.rank()].Release();
    EXPECT_TRUE(IsOk(job.Barrier()));
    EXPECT_TRUE(pending[0].ready() && pending[1].ready());
    EXPECT_EQ(Must(pending[0].Wait()).maximum, 3);
    EXPECT_EQ(Must(pending[1].Wait()).maximum, 4);
  });
}

}  // namespace
}  // namespace gradcoord::test
