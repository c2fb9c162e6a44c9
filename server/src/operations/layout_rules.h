#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "gradcoord/core/error.h"
#include "gradcoord/core/shard.h"
#include "operations/operation.h"

// The rules that each partition of a layout must obey.
namespace gradcoord::server {

// All that a group's members declared under one name.
struct DeclaredPartition {
  Shard first;                  // The first to arrive,
  std::vector<Holder> holders;  // those that agree with it on shape, replicas and frozen,
  std::vector<std::pair<int, Shard>> dissenters;  // and the other members, with their shards.
  bool flat = true;
};

// The rule of a layout that the partition breaks, or nothing. Its holders are sorted as in
// ComparedPartition. The message goes on from "partition NAME ".
std::optional<Error> CheckPartition(const DeclaredPartition& partition, const GroupContext& group);

}  // namespace gradcoord::server
