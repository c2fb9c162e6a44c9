#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace gradcoord {

// One rank's piece of a partition. A partition is one logical tensor: a parameter, a
// tensor-parallel slice or an expert. Plain data, checked when it is declared.
//
// Under the flat rule each shard has ceil(total / shard_world) slots, which are filled in order. So
// the last shards may own fewer elements, or none.
struct Shard {
  std::string name;                 // The partition's identity across the job.
  std::vector<int64_t> shape;       // The partition's own shape; empty for a scalar.
  int shard_rank = 0;               // Which piece this is,
  int shard_world = 1;              // of how many that make one copy.
  int replicas = 1;                 // Complete copies across the group.
  std::optional<int64_t> elements;  // Elements owned; by default, an even split of the flat tensor.
  bool frozen = false;              // Supplying a gradient for it is an error.

  bool operator==(const Shard&) const = default;
};

// Why one rank's declaration is wrong whatever the other ranks hold, or nothing.
std::optional<std::string> CheckShards(std::span<const Shard> shards);

// Whether the replica check covers it.
inline bool IsCompared(const Shard& shard) { return shard.replicas > 1 && !shard.frozen; }

// These take a shard that CheckShards accepts.
int64_t TotalElements(const Shard& shard);
int64_t OwnedElements(const Shard& shard);
// The longest gradient buffer: the owned elements, then padding.
int64_t Slots(const Shard& shard);
// Where the flat rule puts its first element in the partition.
int64_t FlatFirst(const Shard& shard);

}  // namespace gradcoord
