#include "gradcoord/core/shard.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "gradcoord/core/limits.h"

namespace gradcoord {
namespace {

std::string Problem(const std::vector<Shard>& shards) { return CheckShards(shards).value_or(""); }

std::vector<int64_t> OwnedByEach(const std::vector<int64_t>& shape, int world) {
  std::vector<int64_t> owned(world);
  for (int rank = 0; rank < world; ++rank) owned[rank] = OwnedElements({"w", shape, rank, world});
  return owned;
}

TEST(Shard, UnderTheFlatRuleTheLastShardsOwnLessOrNothing) {
  EXPECT_EQ(OwnedByEach({10, 3}, 4), (std::vector<int64_t>{8, 8, 8, 6}));
  EXPECT_EQ(OwnedByEach({5}, 4), (std::vector<int64_t>{2, 2, 1, 0}));
  EXPECT_EQ(OwnedByEach({}, 2), (std::vector<int64_t>{1, 0}));
  EXPECT_EQ(OwnedByEach({3, 0}, 2), (std::vector<int64_t>{0, 0}));
  EXPECT_EQ(Slots({"w", {5}, 3, 4}), 2);
}

TEST(Shard, WithDeclaredElementsHasRoomForThemAndForAnEvenSplit) {
  const Shard larger{.name = "w", .shape = {37, 2}, .shard_world = 4, .elements = 20};
  EXPECT_EQ(OwnedElements(larger), 20);
  EXPECT_EQ(Slots(larger), 20);
  const Shard smaller{.name = "w", .shape = {37, 2}, .shard_world = 4, .elements = 14};
  EXPECT_EQ(OwnedElements(smaller), 14);
  EXPECT_EQ(Slots(smaller), 19);
}

TEST(CheckShards, OfDeclarationsAtTheLimitsAcceptsThem) {
  EXPECT_EQ(Problem({}), "");
  EXPECT_EQ(Problem({{"scalar", {}},
                     {"deep", std::vector<int64_t>(limits::kDimensions, 1)},
                     {"large", {1 << 23, 1 << 23}, 65535, 65536, 65536},
                     {std::string(limits::kPartitionNameBytes, 'n'), {0}}}),
            "");
}

TEST(CheckShards, OfABadFieldNamesThePartitionAndTheValue) {
  const std::string w = "partition \"w\" has ";
  EXPECT_EQ(Problem({{"w", {2, -1}}}), w + "a negative extent in its shape [2, -1]");
  EXPECT_EQ(Problem({{"w", std::vector<int64_t>(17, 1)}}), w + "17 dimensions; the limit is 16");
  EXPECT_EQ(Problem({{"w", {int64_t{1} << 32, int64_t{1} << 32}}}),
            w + "the shape [4294967296, 4294967296]; the limit is 2^46 elements");
  EXPECT_EQ(Problem({{"w", {4}, 0, 0}}), w + "shard_world=0; it must be from 1 to 65536");
  EXPECT_EQ(Problem({{"w", {4}, 0, 1, 65537}}), w + "replicas=65537; it must be from 1 to 65536");
  for (const int rank : {-1, 2}) {
    EXPECT_EQ(Problem({{"w", {4}, rank, 2}}), w + "shard_rank=" + std::to_string(rank) +
                                                  "; with shard_world=2 it must be from 0 to 1");
  }
  for (const int elements : {-1, 5}) {
    EXPECT_EQ(
        Problem({{"w", {4}, 0, 1, 1, elements}}),
        w + "elements=" + std::to_string(elements) + "; with the shape [4] it must be from 0 to 4");
  }
}

TEST(CheckShards, OfABadOrRepeatedNameRefusesIt) {
  EXPECT_EQ(Problem({{"", {1}}}), "partition name is empty");
  EXPECT_TRUE(Problem({{"w", {1}}, {"b", {1}}, {"w", {1}}})
                  .starts_with("partition \"w\" is declared twice"));
}

TEST(CheckShards, OfTooManyShardsStatesTheLimit) {
  EXPECT_EQ(Problem(std::vector<Shard>(limits::kShardsPerRank + 1)),
            "more than 32768 shards are declared, which is the limit for a rank");
}

}  // namespace
}  // namespace gradcoord
