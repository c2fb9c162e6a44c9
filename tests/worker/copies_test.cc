#include <algorithm>
#include <cmath>
#include <functional>
#include <map>

#include "worker/cluster.h"
#include "worker/noise.h"

namespace gradcoord::test {
namespace {

absl::StatusOr<StepResult> MeasureOne(Layout& layout, std::vector<float>& values,
                                      uint32_t order = 0) {
  const Gradient gradient{.name = "w", .values = ViewOf(values), .order = order};
  return layout.Measure({&gradient, 1});
}

TEST(Copies, OfOneNormThatDifferInContentNameTheOddRank) {
  constexpr int kSize = 4096;
  using Change = std::function<void(std::vector<float>&)>;
  const std::map<std::string, Change> changes = {
      {"negated", [](auto& w) { std::ranges::transform(w, w.begin(), std::negate()); }},
      {"reversed", [](auto& w) { std::ranges::reverse(w); }},
      {"shifted by a bucket", [](auto& w) { std::ranges::rotate(w, w.begin() + 16); }},
      {"two rows swapped", [](auto& w) { std::swap_ranges(&w[0], &w[64], &w[64]); }},
      {"another expert", [](auto& w) { w = Noise(kSize, 2); }},
      {"a hundredth missing", [](auto& w) { std::fill_n(w.begin(), kSize / 100, 0); }}};
  Cluster().Run(3, [&](Job& job) {
    Layout layout = Must(job.Declare({{.name = "w", .shape = {kSize}, .replicas = 3}}));
    for (int odd = 0; odd < 3; ++odd) {
      for (const auto& [name, change] : changes) {
        std::vector<float> w = Noise(kSize, 1);
        if (job.rank() == odd) change(w);
        const absl::Status status = MeasureOne(layout, w).status();
        EXPECT_TRUE(Fails(status, ErrorKind::kReplica, {"\"w\" differ"})) << name;
        EXPECT_EQ(Blamed(status), std::vector{odd}) << name;
      }
    }
  });
}

TEST(Copies, ThatAreSparseAreComparedWhereTheirRowsLie) {
  Cluster().Run(2, [](Job& job) {
    Layout layout = Must(job.Declare({{.name = "w", .shape = {1000, 2}, .replicas = 2}}));
    std::vector<float> values;
    const auto clip = [&](std::vector<int64_t> rows, int64_t row_length = 2) {
      const Gradient gradient{
          .name = "w", .values = ViewOf(values), .row_length = row_length, .rows = rows};
      return layout.Clip({&gradient, 1}, {.max_norm = 2.5, .epsilon = 0});
    };
    values = {3, 0, 0, 4};
    EXPECT_TRUE(Fails(clip({5, 998 + job.rank()}).status(), ErrorKind::kReplica, {"differ"}));
    for (const std::vector<int64_t>& rows : {std::vector<int64_t>{5, 5}, {-1, 5}, {5, 1000}}) {
      EXPECT_TRUE(Fails(clip(rows).status(), ErrorKind::kArgument, {"do not ascend"}));
    }
    EXPECT_TRUE(Fails(clip({5}).status(), ErrorKind::kArgument, {"has 4 elements; expected 2"}));
    EXPECT_EQ(Must(clip({5, 999})).norm, 5);
    EXPECT_EQ(values, (std::vector<float>{1.5, 0, 0, 2}));
    if (job.rank() == 1) {  // The same gradient, but dense.
      values.assign(2000, 0);
      values[10] = 1.5;
      values[1999] = 2;
    }
    EXPECT_EQ(Must(clip({5, 999}, job.rank() == 1 ? 0 : 2)).norm, 2.5);
  });
}

TEST(Copies, MayLieWithinTheToleranceOfEachOther) {
  Cluster().Run(2, [](Job& job) {
    Layout layout = Must(job.Declare({{.name = "w", .shape = {1000}, .replicas = 2}}));
    for (unsigned seed = 0; seed < 50; ++seed) {
      for (const float distance : {0.003F, 0.04F}) {
        std::vector<float> w = Noise(1000, seed);
        const std::vector<float> drift = Noise(1000, seed + 100);
        for (size_t i = 0; job.rank() == 1 && i < w.size(); ++i) w[i] += distance * drift[i];
        const absl::StatusOr<StepResult> result = MeasureOne(layout, w);
        EXPECT_EQ(result.ok(), distance < 0.01) << seed;
        EXPECT_EQ(result.value_or(StepResult()).warning, "");
      }
    }
  });
}

TEST(Copies, ShardedDifferentlyAreComparedByContentOnlyUnderTheFlatRule) {
  Cluster().Run(3, [](Job& job) {
    for (const bool flat : {true, false}) {
      Shard shard{"w", {101}, job.rank() / 2, job.rank() == 0 ? 1 : 2, 2};
      const std::vector<float> whole = Noise(101, 1);
      const auto first = whole.begin() + FlatFirst(shard);
      std::vector<float> w(first, first + OwnedElements(shard));
      if (!flat) shard.elements = std::ssize(w);
      Layout layout = Must(job.Declare({shard}));
      EXPECT_TRUE(IsOk(MeasureOne(layout, w).status()));
      if (job.rank() == 2) std::ranges::reverse(w);
      EXPECT_EQ(MeasureOne(layout, w).ok(), !flat);
    }
  });
}

TEST(Copies, InAnotherOrderOrTypeAreNotTakenToDiffer) {
  Cluster().Run(2, [](Job& job) {
    Layout layout = Must(job.Declare({{.name = "w", .shape = {2, 2}, .replicas = 2}}));
    std::vector<float> w = {1, 2, 3, 4};
    std::vector<double> wide(w.begin(), w.end());
    const Gradient gradient{"w", job.rank() == 0 ? ViewOf(w) : ViewOf(wide)};
    EXPECT_TRUE(IsOk(layout.Measure({&gradient, 1}).status()));
    if (job.rank() == 1) std::swap(w[1], w[2]);
    EXPECT_TRUE(IsOk(MeasureOne(layout, w, job.rank()).status()));
  });
}

TEST(Copies, ThatShouldBeIdenticalWarnOfOneBitOnceInAWhile) {
  Cluster().Run(3, [](Job& job) {
    Layout layout = Must(job.Declare({{.name = "w", .shape = {100}, .replicas = 3}}));
    layout.ExpectIdenticalCopies();
    std::vector<float> w = Noise(100, 1);
    EXPECT_EQ(Must(MeasureOne(layout, w)).warning, "");
    if (job.rank() == 1) w[7] = std::nextafter(w[7], 100.0F);
    const std::string warning = Must(MeasureOne(layout, w)).warning;
    EXPECT_NE(warning.find("differ slightly on rank 1 "), std::string::npos) << warning;
    EXPECT_EQ(Must(MeasureOne(layout, w)).warning, "");
  });
}

TEST(Unused, IsWhatEveryHolderNamesAndIsZero) {
  Cluster().Run(2, [](Job& job) {
    std::vector<Shard> shards;
    for (const char* name : {"idle", "used by one", "set by hand"}) {
      shards.push_back({name, {2}, job.rank(), 2});
    }
    Layout layout = Must(job.Declare(shards));
    std::vector<std::vector<float>> values = {{0}, {0}, {static_cast<float>(job.rank())}};
    std::vector<Gradient> gradients;
    gradients.reserve(3);
    for (size_t i = 0; i < 3; ++i) gradients.push_back({shards[i].name, ViewOf(values[i])});
    layout.NoteUnused({"idle", job.rank() == 0 ? "used by one" : "idle", "set by hand"});
    Must(layout.FinishStep(gradients, {1, 1}));
    EXPECT_EQ(layout.unused().front(), "idle");
    EXPECT_EQ(layout.unused().back(), "idle");
    Must(layout.FinishStep(gradients, {1, 1}));
    EXPECT_TRUE(layout.unused().empty());
  });
}

}  // namespace
}  // namespace gradcoord::test
