#include <functional>
#include <map>
#include <random>
#include <set>

#include "server/cluster.h"

namespace gradcoord::test {
namespace {

using Layout = std::vector<std::vector<Shard>>;  // By rank.

Shard Piece(int shard_rank, int shard_world, int replicas = 1,
            std::optional<int64_t> elements = std::nullopt) {
  return {"w", {10}, shard_rank, shard_world, replicas, elements};
}

Shard Copy(int replicas) { return Piece(0, 1, replicas); }

Job& Declare(Cluster& cluster, const Layout& layout) {
  Job& job = cluster.Start(static_cast<int>(layout.size()));
  for (Worker& worker : job) worker.Declare(layout[worker.rank]);
  return job;
}

testing::AssertionResult Holds(const Layout& layout) {
  Cluster cluster;
  return AllOk(Declare(cluster, layout));
}

// A refused layout fails only its own round.
testing::AssertionResult IsRefused(const Layout& layout, const std::vector<int>& ranks,
                                   const std::vector<std::string>& facts) {
  Cluster cluster;
  Job& job = Declare(cluster, layout);
  const testing::AssertionResult refused = AllFailed(job, {ErrorKind::kLayout, ranks, facts});
  return refused ? CarriesOn(job) : refused;
}

TEST(Declare, CopiesShardsAndBothTogetherHold) {
  EXPECT_TRUE(Holds({{Copy(2)}, {Copy(2)}}));
  EXPECT_TRUE(Holds({{Piece(0, 3)}, {Piece(1, 3)}, {Piece(2, 3)}}));
  EXPECT_TRUE(Holds({{Piece(0, 2, 2)}, {Piece(1, 2, 2)}, {Piece(0, 2, 2)}, {Piece(1, 2, 2)}}));
}

TEST(Declare, CopiesThatDifferInShardWorldHold) {
  EXPECT_TRUE(Holds({{Copy(2)}, {Piece(0, 2, 2)}, {Piece(1, 2, 2)}}));
}

TEST(Declare, RanksWithOtherPartitionsOrNoneHold) {
  EXPECT_TRUE(Holds({{Shard{"stage0", {4, 4}}}, {Shard{"scalar", {}}, Shard{"empty", {0}}}, {}}));
}

TEST(Declare, UnevenAndEmptyShardsThatTotalTheShapeHold) {
  EXPECT_TRUE(Holds({{Piece(0, 3, 1, 7)}, {Piece(1, 3, 1, 0)}, {Piece(2, 3, 1, 3)}}));
  EXPECT_TRUE(Holds({{Shard{"b", {1}, 0, 2}}, {Shard{"b", {1}, 1, 2}}}));
}

TEST(Declare, MoreCopiesThanReplicasNamesTheHoldersAndBothRemedies) {
  EXPECT_TRUE(IsRefused({{Copy(1)}, {Copy(1)}, {}}, {0, 1},
                        {"\"run1\"", "\"w\"", "replicas=1", "2 complete copies", "node0", "node1",
                         "declare replicas=2", "different names"}));
}

TEST(Declare, FewerCopiesThanReplicasNamesTheRankThatLacksOne) {
  EXPECT_TRUE(IsRefused({{Copy(3)}, {}, {Copy(3)}}, {1}, {"replicas=3", "not by rank 1"}));
}

TEST(Declare, MissingShardIsNamed) {
  EXPECT_TRUE(IsRefused({{Piece(0, 3)}, {Piece(1, 3)}, {}}, {2}, {"nobody holds shard 2"}));
  EXPECT_TRUE(IsRefused({{Piece(0, 4)}, {Piece(1, 4)}}, {0, 1}, {"nobody holds shards 2, 3"}));
}

TEST(Declare, DoubledShardNamesItsHoldersAndTheShardLeftOut) {
  EXPECT_TRUE(IsRefused({{Piece(0, 3)}, {Piece(1, 3)}, {Piece(1, 3)}}, {1, 2},
                        {"shard 1 is declared more than once", "nobody holds shard 2"}));
}

TEST(Declare, ShardsHeldUnequallyOftenAreRefused) {
  EXPECT_TRUE(IsRefused({{Piece(0, 2, 2)}, {Piece(0, 2, 2)}, {Piece(1, 2, 2)}, {}}, {3},
                        {"fewer than 2 ranks hold shard 1"}));
}

TEST(Declare, OneRankWithAnotherShardWorldIsNamed) {
  for (const Shard& odd : {Piece(2, 4), Piece(1, 2), Piece(0, 1)}) {
    EXPECT_TRUE(IsRefused({{Piece(0, 3)}, {Piece(1, 3)}, {odd}}, {2},
                          {"shard_world=3", "shard_world=" + std::to_string(odd.shard_world)}));
  }
  EXPECT_TRUE(IsRefused({{Piece(0, 2, 2)}, {Piece(1, 4, 2)}, {Piece(0, 2, 2)}, {Piece(1, 2, 2)}},
                        {1}, {"shard_world=4"}));
}

TEST(Declare, ShapeReplicasOrFrozenThatDiffersNamesTheMinorityWhoeverCameFirst) {
  Shard reshaped = Copy(3);
  reshaped.shape = {2, 5};
  EXPECT_TRUE(IsRefused({{reshaped}, {Copy(3)}, {Copy(3)}}, {0}, {"shape=[2, 5]", "shape=[10]"}));
  EXPECT_TRUE(IsRefused({{Copy(3)}, {Copy(2)}, {Copy(3)}}, {1}, {"replicas=2", "replicas=3"}));
  Shard frozen = Copy(3);
  frozen.frozen = true;
  EXPECT_TRUE(IsRefused({{Copy(3)}, {Copy(3)}, {frozen}}, {2}, {"frozen=true", "frozen=false"}));
}

TEST(Declare, DisagreementWithNoMajorityNamesAll) {
  EXPECT_TRUE(IsRefused({{Copy(2)}, {Copy(1)}}, {0, 1}, {"replicas=1", "replicas=2"}));
}

TEST(Declare, HoldersOfOneShardThatOwnDifferentCountsAreRefused) {
  EXPECT_TRUE(
      IsRefused({{Copy(3)}, {Piece(0, 1, 3, 9)}, {Copy(3)}}, {1}, {"elements=9", "elements=10"}));
}

TEST(Declare, ElementsThatDoNotTotalTheShapeAreRefused) {
  EXPECT_TRUE(IsRefused({{Piece(0, 2, 1, 6)}, {Piece(1, 2, 1, 6)}}, {0, 1},
                        {"10 elements", "has 12", "without padding"}));
}

TEST(Declare, ShardThatIsWrongByItselfNamesItsRankAndField) {
  const auto alone = [](const std::vector<Shard>& shards, const std::string& fact) {
    return IsRefused({{}, shards}, {1}, {"node1", fact});
  };
  EXPECT_TRUE(alone({Copy(1), Copy(1)}, "declared twice"));
  EXPECT_TRUE(alone({Piece(2, 2)}, "shard_rank=2"));
  EXPECT_TRUE(alone({Piece(-1, 2)}, "shard_rank=-1"));
  EXPECT_TRUE(alone({Piece(0, 0)}, "shard_world=0"));
  EXPECT_TRUE(alone({Copy(0)}, "replicas=0"));
  EXPECT_TRUE(alone({Piece(0, 1, 1, 11)}, "elements=11"));
  EXPECT_TRUE(alone({Shard{"w", {3, -1}}}, "negative"));
  EXPECT_TRUE(alone({Shard{"w", {int64_t{1} << 40, int64_t{1} << 40}}}, "2^46"));
  EXPECT_TRUE(alone({Shard{"", {1}}}, "empty"));
}

TEST(Declare, SeveralWrongPartitionsAreCounted) {
  const std::vector<Shard> shards = {{"a", {1}}, {"b", {1}}, {"c", {1}}};
  EXPECT_TRUE(IsRefused({shards, shards}, {0, 1}, {"\"a\"", "3 partitions"}));
}

// The rules for one partition, as the manual states them.
bool HoldsByTheBook(const std::vector<Shard>& shards) {
  if (shards.empty()) return true;
  const int64_t total = shards[0].shape[0];
  std::map<int, std::map<int, std::vector<int64_t>>> owned;  // By shard_world and shard_rank.
  for (const Shard& s : shards) {
    if (s.shape != shards[0].shape || s.replicas != shards[0].replicas) return false;
    if (s.frozen != shards[0].frozen || s.shard_rank >= s.shard_world) return false;
    const int64_t slots = (total + s.shard_world - 1) / s.shard_world;
    const int64_t flat = std::min(slots, std::max<int64_t>(0, total - s.shard_rank * slots));
    owned[s.shard_world][s.shard_rank].push_back(s.elements.value_or(flat));
  }
  size_t copies = 0;
  for (auto& [shard_world, pieces] : owned) {
    int64_t elements = 0;
    for (int index = 0; index < shard_world; ++index) {
      const std::vector<int64_t>& sizes = pieces[index];
      if (sizes.size() != pieces[0].size()) return false;
      if (std::set(sizes.begin(), sizes.end()).size() != 1) return false;
      elements += sizes[0];
    }
    if (elements != total) return false;
    copies += pieces[0].size();
  }
  return copies == static_cast<size_t>(shards[0].replicas);
}

TEST(Declare, RandomLayoutsHoldExactlyWhenTheWrittenRulesSay) {
  constexpr int kRanks = 10;
  std::mt19937 engine(1);
  const auto below = [&](size_t count) { return static_cast<int>(engine() % count); };
  Cluster cluster;
  Job& job = cluster.Start(kRanks);
  std::map<bool, int> seen;
  for (int trial = 0; trial < 1500; ++trial) {
    // A layout that holds, then up to two small changes.
    std::vector<Shard> shards;
    const int replicas = 1 + below(3);
    const int64_t total = below(6);
    for (int copy = 0; copy < replicas; ++copy) {
      const int world = 1 + below(3);
      for (int i = 0; i < world; ++i) shards.push_back({"w", {total}, i, world, replicas});
    }
    for (int changes = below(3); changes > 0 && !shards.empty(); --changes) {
      Shard& shard = shards[below(shards.size())];
      const std::function<void()> edits[] = {[&] { shard.shard_rank = below(3); },
                                             [&] { shard.shard_world = 1 + below(3); },
                                             [&] { shard.replicas = 1 + below(3); },
                                             [&] { shard.elements = below(total + 1); },
                                             [&] { shard.shape = {below(6)}; },
                                             [&] { shard.frozen = true; },
                                             [&] { shards.pop_back(); },
                                             [&] { shards.push_back(Shard(shard)); }};
      edits[below(shards.size() < kRanks ? 8 : 7)]();
    }
    const int first = below(kRanks);
    for (size_t i = 0; i < kRanks; ++i) {
      job[(first + 3 * i) % kRanks].Declare(i < shards.size() ? std::vector{shards[i]}
                                                              : std::vector<Shard>());
    }
    const bool holds = HoldsByTheBook(shards);
    ++seen[holds];
    ASSERT_EQ(static_cast<bool>(AllOk(job)), holds) << "trial " << trial;
    if (holds) continue;
    const std::vector<int> blamed = job[0].answer->error->ranks;
    ASSERT_FALSE(blamed.empty()) << "trial " << trial;
    ASSERT_TRUE(AllFailed(job, {ErrorKind::kLayout, blamed, {"\"w\""}})) << "trial " << trial;
  }
  EXPECT_GT(seen[true], 300);
  EXPECT_GT(seen[false], 300);
}

TEST(Declare, RightNumberOfHoldersWithOneWrongIndexIsToldTheDeclaredCount) {
  EXPECT_TRUE(IsRefused({{Piece(0, 2, 2)}, {Piece(1, 2, 2)}, {Piece(0, 2, 2)}, {Piece(0, 2, 2)}},
                        {0, 2, 3}, {"shard 1", "must be declared twice"}));
}

}  // namespace
}  // namespace gradcoord::test
