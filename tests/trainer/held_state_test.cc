#include "elastic/held_state.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace gradcoord::trainer {
namespace {

using Ranks = std::vector<int>;

Offer ShardOf(int shard_rank, int shard_world, int64_t step = 7, uint64_t epoch = 2) {
  return {shard_rank, shard_world, {.record = {.step = step, .epoch = epoch}, .logged = false}};
}

std::optional<Recovery> Plan(const std::vector<Offer>& offers, const Ranks& holders) {
  std::vector<std::vector<double>> numbers;
  numbers.reserve(offers.size());
  for (const Offer& offer : offers) numbers.push_back(EncodeOffer(offer));
  return PlanRecovery(numbers, holders);
}

TEST(PlanRecovery, FindsOneGiverForEachShardAmongReplicas) {
  EXPECT_EQ(Plan({ShardOf(1, 2), {}, ShardOf(1, 2), ShardOf(0, 2)}, {0, 2, 3}).value().givers,
            (Ranks{3, 0}));
}

TEST(PlanRecovery, WithALostShardStillSaysHowFarTheRunCame) {
  const Recovery recovery = Plan({ShardOf(0, 3), ShardOf(2, 3), {}}, {0, 1}).value();
  EXPECT_EQ(recovery.givers, Ranks{});
  EXPECT_EQ(recovery.summary.record.step, 7);
}

TEST(PlanRecovery, TakesAWholeThatOneRankGotBeforeTheHandoverFailed) {
  EXPECT_EQ(Plan({ShardOf(0, 3), ShardOf(0, 1)}, {0, 1}).value().givers, Ranks{1});
}

TEST(PlanRecovery, TakesAnEvictedRanksShardOnlyIfItIsOfTheHoldersState) {
  EXPECT_EQ(Plan({ShardOf(0, 2), ShardOf(1, 2)}, {0}).value().givers, (Ranks{0, 1}));
  for (const Offer& stale : {ShardOf(1, 2, 6), ShardOf(1, 2, 7, 1), ShardOf(0, 1, 9, 1)}) {
    EXPECT_EQ(Plan({ShardOf(0, 2), stale}, {0}).value().givers, Ranks{});
  }
  EXPECT_FALSE(Plan({ShardOf(0, 1), {}}, {}).has_value());
}

TEST(PlanRecovery, CarriesTheLastStepsRecordAndWhetherAnyRankLoggedIt) {
  Offer offer = {0, 1, {{7, 4, 2, {.norm = NAN, .finite = false, .loss = 0.1, .weight = 9}}}};
  offer.summary.updates = 5;
  offer.summary.skips = 2;
  offer.summary.logged = false;
  const StateSummary found = Plan({offer, ShardOf(0, 1)}, {0, 1}).value().summary;
  const StepResult& result = found.record.result;
  EXPECT_TRUE(found.updates == 5 && found.skips == 2 && found.record.world_size == 4);
  EXPECT_TRUE(std::isnan(result.norm) && !result.finite && result.loss == 0.1);
  EXPECT_EQ(result.weight, 9);
  EXPECT_FALSE(found.logged);

  offer.summary.logged = true;
  EXPECT_TRUE(Plan({ShardOf(0, 1), offer}, {0, 1}).value().summary.logged);
}

}  // namespace
}  // namespace gradcoord::trainer
