// Limits by group, loss terms and spikes in a queued step.

#include "cuda/busy_stream.h"
#include "gradcoord/worker/lone_step.h"
#include "worker/tensors.h"

namespace gradcoord::test {
namespace {

// The same gradients on the CPU and on a stream. Those of one limit are not neighbours.
struct Twins {
  static constexpr const char* kNames[] = {"a.0", "b.0", "rest", "a.1", "b.1"};

  Twins(const BusyStream& stream, float scale) {
    for (const char* name : kNames) {
      Floats& values = on_cpu.emplace_back(Normal(3000, on_cpu.size()));
      for (float& value : values) value *= scale;
      plain.push_back({name, ViewOf(values)});
      given.push_back({name, on_gpu.emplace_back(stream.Put(values)).view()});
    }
  }

  bool AreEqual() const {
    return std::ranges::equal(on_cpu, on_gpu, {}, {}, [](auto& t) { return Download(t.view()); });
  }

  std::vector<Floats> on_cpu;
  std::vector<GpuFloats> on_gpu;
  std::vector<Gradient> plain;
  std::vector<Gradient> given;
};

TEST(QueuedGroups, EachHasItsOwnFactorAndASpikeLeavesZeros) {
  Cluster().Run(2, [](Job& job) {
    const BusyStream stream(job.rank());
    std::vector<Shard> shards;
    for (const char* name : Twins::kNames) shards.push_back({name, {3000}, 0, 1, 2});
    Layout blocking = Must(job.Declare(shards));
    Layout queued = Must(job.Declare(shards));
    StepSettings settings{.max_norm = std::nullopt,
                          .loss_scale = 2,
                          .norms = {{"first", {"*.0"}}},
                          .limits = {{"a.*", 1}, {"b.*", 3}},
                          .skip = SkipSpikes{.window = 4}};
    LossTotals totals;
    totals.AddTerm("x", 6, 3, 0);
    totals.AddTerm("y", 1, 2, 0);
    const QueuedLoss loss{
        .microbatches = {{6.0, 3.0, int64_t{0}, 0, "x"}, {1.0, 2.0, int64_t{0}, 0, "y"}}};
    for (int step = 0; step < 5; ++step) {
      if (step == 4) settings.limits = {{"*.1", 2}};
      const bool is_spike = step == 2;
      const Twins twins(stream, is_spike ? 100 : 1);
      Must(blocking.AnnounceWeights({{"x", 3}, {"y", 2}}));
      const StepResult expected = Must(blocking.FinishTotals(twins.plain, totals, settings));
      EXPECT_EQ(std::pair(expected.skipped, expected.clipped), std::pair(is_spike, !is_spike));

      Must(queued.AnnounceWeights({{"x", 3}, {"y", 2}}));
      stream.Hold();
      const QueueOptions options{.scalars = stream.scalars(), .fused = step % 2 == 1};
      const PendingStep pending =
          Must(queued.FinishStepAsync(twins.given, loss, settings, options));
      EXPECT_FALSE(pending.ready());
      ASSERT_TRUE(stream.RunsDry());
      const StepResult result = Must(pending.Wait());
      EXPECT_EQ(std::tuple(result.norms, result.losses, result.skipped),
                std::tuple(expected.norms, expected.losses, is_spike));
      const StepScalars scalars = stream.ReadScalars();
      EXPECT_EQ(std::tuple(scalars.ok, scalars.found_inf, scalars.divisor, scalars.loss),
                std::tuple(!is_spike, is_spike ? 1 : 0, 1, 2.5));
      EXPECT_TRUE(twins.AreEqual()) << step;
    }
  });
}

TEST(QueuedGroups, ALoneClipAppliesThemToo) {
  const BusyStream stream;
  const Twins twins(stream, 1);
  const StepSettings settings{.max_norm = 5, .limits = {{"a.*", 1}, {"b.*", std::nullopt}}};
  EXPECT_TRUE(Must(LoneStep(1).Clip(twins.plain, settings)).clipped);
  LoneStep step(1);
  stream.Hold();
  ASSERT_TRUE(Must(step.ClipAsync(twins.given, settings, stream.scalars())));
  ASSERT_TRUE(stream.RunsDry());
  EXPECT_TRUE(twins.AreEqual());
  EXPECT_TRUE(Fails(step.ClipAsync(twins.given, {.skip = SkipSpikes()}, stream.scalars()).status(),
                    ErrorKind::kArgument, {"cannot report norms or skip"}));
}

}  // namespace
}  // namespace gradcoord::test
