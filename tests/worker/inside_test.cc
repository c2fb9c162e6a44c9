// Loss terms, norms and limits by group, and spikes, on layouts, accumulators and alone.

#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "gradcoord/worker/lone_step.h"
#include "worker/tensors.h"

namespace gradcoord::test {
namespace {

using Norms = std::map<std::string, double>;
using Doubles = std::vector<double>;

// Of very different sizes, so that any rounded sum would depend on its order.
Doubles Scattered(unsigned seed) {
  std::mt19937 random(seed);
  Doubles values(12);
  for (double& value : values) value = std::exp(std::normal_distribution<double>(0, 3)(random));
  return values;
}

TEST(Groups, NormsAndClippedGradientsHaveTheSameBitsUnderAnyLayout) {
  const std::vector<std::string> names = {"actor.0", "actor.1", "critic.0", "rest"};
  const StepSettings settings{.max_norm = std::nullopt,
                              .loss_scale = 4,
                              .norms = {{"first", {"*.0", "actor.[0]"}}, {"actor", {"actor.?"}}},
                              .limits = {{"actor.*", 0.5}, {"critic.*", 0.25}}};
  std::vector<Doubles> clipped;
  std::vector<Gradient> alone;
  Doubles squares;
  for (const std::string& name : names) {
    Doubles& values = clipped.emplace_back(Scattered(clipped.size()));
    alone.push_back({name, ViewOf(values)});
    squares.push_back(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / 16);
  }
  const StepResult expected = Must(LoneStep(1).Clip(alone, settings));
  const double actor = std::sqrt(squares[0] + squares[1]);
  EXPECT_DOUBLE_EQ(expected.norms.at("first"), std::sqrt(squares[0] + squares[2]));
  EXPECT_DOUBLE_EQ(expected.norms.at("actor"), actor);
  EXPECT_DOUBLE_EQ(clipped[1][5], Scattered(1)[5] / 4 * 0.5 / (actor + 1e-6));
  EXPECT_DOUBLE_EQ(clipped[2][5], Scattered(2)[5] / 4 * 0.25 / (std::sqrt(squares[2]) + 1e-6));
  EXPECT_EQ(clipped[3][5], Scattered(3)[5] / 4);

  Cluster().Run(3, [&](Job& job) {
    const int rank = job.rank();
    // Each partition in turn is copied, sharded, on one rank only, and on two.
    for (int turn = 0; turn < 4; ++turn) {
      std::vector<Shard> shards;
      std::vector<Doubles> values;
      std::vector<Doubles> wanted;
      std::vector<Gradient> gradients;
      for (int i = 3; i >= 0; --i) {
        const int way = (i + turn) % 4;
        if ((way == 2 && rank != 1) || (way == 3 && rank == 1)) continue;
        const int replicas = std::array{3, 1, 1, 2}[way];
        shards.push_back({names[i], {12}, way == 1 ? rank : 0, way == 1 ? 3 : 1, replicas});
        const auto own = [&](const Doubles& all) {
          return way == 1 ? Doubles(all.begin() + 4 * rank, all.begin() + 4 * rank + 4) : all;
        };
        gradients.push_back({names[i], ViewOf(values.emplace_back(own(Scattered(i))))});
        wanted.push_back(own(clipped[i]));
      }
      const StepResult result = Must(Must(job.Declare(shards)).Clip(gradients, settings));
      EXPECT_EQ(result.norms, expected.norms);
      EXPECT_EQ(result.coefficient, expected.coefficient);
      EXPECT_EQ(values, wanted);
    }
  });
}

TEST(Groups, OnlyTheGroupThatHoldsANanHasOneAndNothingIsWritten) {
  Cluster().Run(2, [](Job& job) {
    const std::string name = job.rank() == 0 ? "a" : "b";
    Layout layout = Must(job.Declare({{name, {2}}, {"idle", {2}, job.rank(), 2}}));
    Floats values{3, job.rank() == 0 ? 4 : NAN};
    const Gradient gradient{name, ViewOf(values)};
    const StepSettings settings{.norms_by_partition = true, .limits = {{"a", 1}}};
    const StepResult result = Must(layout.Clip({&gradient, 1}, settings));
    EXPECT_EQ(std::tuple(result.ok(), result.clipped, values[0]), std::tuple(false, false, 3));
    EXPECT_EQ(std::pair(result.norms.at("a"), result.norms.at("idle")), std::pair(5.0, 0.0));
    EXPECT_TRUE(std::isnan(result.norms.at("b")));

    if (job.rank() == 1) layout.VetoNextStep();
    EXPECT_TRUE(std::isnan(Must(layout.Clip({&gradient, 1}, settings)).norms.at("a")));
  });
}

TEST(Groups, WhatOneHolderMatchesCountsOnAllAndMistakesFailOnAll) {
  Cluster().Run(2, [](Job& job) {
    Layout layout = Must(job.Declare({{.name = "embed", .shape = {2}, .replicas = 2}}));
    layout.SetAliases({{"embed", {job.rank() == 0 ? "input" : "head"}}});
    Floats values{3, 4};
    const Gradient gradient{"embed", ViewOf(values)};
    const auto clip = [&](const StepSettings& with) { return layout.Clip({&gradient, 1}, with); };
    EXPECT_TRUE(Fails(clip({.limits = {{"input", 1}, {"head", 1}}}).status(), ErrorKind::kLayout,
                      {R"("embed" matches both "input" and "head")"}));
    EXPECT_TRUE(Fails(clip({.norms = {{"n", {"head", "emb"}}}}).status(), ErrorKind::kLayout,
                      {R"("emb", which matches no parameter on any rank)"}));
    EXPECT_EQ(
        Must(clip({.epsilon = 0, .norms = {{"n", {"head"}}}, .limits = {{"head", 2.5}}})).norms,
        (Norms{{"n", 5}}));
    EXPECT_EQ(values, (Floats{1.5, 2}));
    EXPECT_TRUE(Fails(clip({.limits = {{"head", 1 + job.rank()}}}).status(), ErrorKind::kOrder,
                      {"max_norm [1, 1]", "max_norm [2, 1]"}));
  });
}

TEST(Terms, EachIsOverItsOwnWeightAndASharedLossCountsOnce) {
  Cluster().Run(3, [](Job& job) {
    // Ranks 0 and 1 share a batch, and rank 2 lacks a term.
    Layout layout = Must(job.Declare({{.name = "w", .shape = {1}, .replicas = 3}}));
    const bool is_last = job.rank() == 2;
    layout.ShareLoss({.first = is_last ? 2 : 0});
    const TermWeights own =
        is_last ? TermWeights{{"a", 5}} : TermWeights{{"a", 3}, {"b", 2}, {"c", 0}};
    const TermWeights total{{"a", 8}, {"b", 2}, {"c", 0}};
    EXPECT_EQ(Must(layout.AnnounceWeights(own)), total);
    LossTotals loss;
    for (const auto& [term, weight] : own) loss.AddTerm(term, weight > 0 ? 1 : NAN, weight, 1);
    Floats values{0.5};
    const Gradient gradient{"w", ViewOf(values)};
    const StepResult result = Must(layout.FinishTotals({&gradient, 1}, loss));
    EXPECT_EQ(result.losses, (Norms{{"a", 0.25}, {"b", 0.5}, {"c", 0}}));
    EXPECT_EQ(result.weights, total);
    EXPECT_EQ(std::tuple(result.loss, result.norm, values[0]), std::tuple(0.75, 0.5, 0.5));
    EXPECT_TRUE(Fails(layout.FinishTotals({&gradient, 1}, loss).status(), ErrorKind::kArgument,
                      {"were not announced"}));

    Must(layout.AnnounceWeights(own));
    EXPECT_TRUE(Fails(layout.FinishStep({&gradient, 1}, {1, 5}).status(), ErrorKind::kArgument,
                      {"a loss without terms"}));
    EXPECT_EQ(Must(layout.AnnounceWeight(2)), 4);
    EXPECT_EQ(Must(layout.FinishStep({&gradient, 1}, {1, 2})).norm, 0.5);
    EXPECT_EQ(Must(layout.FinishStep({&gradient, 1}, {1, 2})).norm, 0.125);
  });
}

TEST(Terms, AnAccumulatorsSeedDividesByTheAnnouncedWeight) {
  Accumulator accumulator =
      Must(Accumulator::Create({{"w", 1}}, {.steps = 1, .settings = {10, 0, 8}}));
  Must(accumulator.AnnounceWeights({{"", 4}}));
  Floats values{12};
  const NamedTensor tensor{"w", ViewOf(values)};
  const auto backward = [&](double seed) -> absl::StatusOr<std::span<const NamedTensor>> {
    values[0] *= static_cast<float>(seed);
    return std::span(&tensor, 1);
  };
  EXPECT_EQ(Elements(Must(accumulator.BackwardSum({1, 4}, backward)).window.value()), Floats{3});
}

TEST(Spikes, BoundAccumulatorsSkipTogetherAfterARestore) {
  const TemporaryFolder folder;
  Cluster().Run(2, [&](Job& job) {
    const auto made = [&] {
      const AccumulatorOptions options{.steps = 1, .settings = {.skip = SkipSpikes{.window = 4}}};
      return Must(Accumulator::Create(Must(job.Declare({{"w", {2}, job.rank(), 2}})), options));
    };
    Accumulator first = made();
    for (int i = 0; i < 2; ++i) EXPECT_TRUE(Finished(Feed(first, {1})).ok());
    const std::filesystem::path path = folder / std::to_string(job.rank());
    ASSERT_TRUE(IsOk(first.Save(path)));
    Accumulator second = made();
    ASSERT_TRUE(IsOk(second.Restore(path)));
    const WindowResult spike = Finished(Feed(second, {job.rank() == 0 ? 1.0F : 90.0F}));
    EXPECT_EQ(std::tuple(spike.finite, spike.skipped, Elements(spike)),
              std::tuple(true, true, Floats{0}));
    EXPECT_TRUE(Finished(Feed(second, {1})).ok());
  });
}

}  // namespace
}  // namespace gradcoord::test
