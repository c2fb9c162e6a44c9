#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

// Who holds which shard of a partition.
namespace gradcoord::server {

// One member's shard of a partition.
struct Holder {
  int32_t shard_world;
  int32_t shard_rank;
  int32_t member;  // Its index in the group.
  int32_t slot;    // Its index among that member's compared shards.
  int64_t elements;
};

// Calls `visit` with each run of `holders` in which `field` is equal.
template <typename Visit>
void ForEachRun(std::span<const Holder> holders, int32_t Holder::*field, const Visit& visit) {
  while (!holders.empty()) {
    size_t end = 1;
    while (end < holders.size() && holders[end].*field == holders[0].*field) ++end;
    visit(holders.first(end));
    holders = holders.subspan(end);
  }
}

// A partition with more than one copy, in a layout that holds.
struct ComparedPartition {
  std::string name;
  std::vector<Holder> holders;  // By shard_world, then shard_rank, then member.
  bool flat;                    // All follow the flat rule, which says where each element lies.
};

}  // namespace gradcoord::server
