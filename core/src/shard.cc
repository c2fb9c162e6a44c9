#include "gradcoord/core/shard.h"

#include <algorithm>
#include <string_view>
#include <unordered_set>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord {
namespace {

using std::to_string;

// Keeps byte counts, and totals over the largest job, inside 64 bits.
constexpr int64_t kMaxElements = int64_t{1} << 46;

std::optional<std::string> CheckShape(std::span<const int64_t> shape) {
  if (shape.size() > limits::kDimensions) {
    return "has " + to_string(shape.size()) + " dimensions; the limit is " +
           to_string(limits::kDimensions);
  }
  int64_t total = 1;
  for (const int64_t extent : shape) {
    if (extent < 0) return "has a negative extent in its shape " + FormatShape(shape);
    if (__builtin_mul_overflow(total, extent, &total) || total > kMaxElements) {
      return "has the shape " + FormatShape(shape) + "; the limit is 2^46 elements";
    }
  }
  return std::nullopt;
}

std::optional<std::string> CheckFields(const Shard& shard) {
  if (auto problem = CheckShape(shard.shape)) return problem;
  const auto check_count = [](const char* field, int value) -> std::optional<std::string> {
    if (value >= 1 && value <= limits::kWorldSize) return std::nullopt;
    return std::string("has ") + field + "=" + to_string(value) + "; it must be from 1 to " +
           to_string(limits::kWorldSize);
  };
  if (auto problem = check_count("shard_world", shard.shard_world)) return problem;
  if (auto problem = check_count("replicas", shard.replicas)) return problem;
  if (shard.shard_rank < 0 || shard.shard_rank >= shard.shard_world) {
    return "has shard_rank=" + to_string(shard.shard_rank) +
           "; with shard_world=" + to_string(shard.shard_world) + " it must be from 0 to " +
           to_string(shard.shard_world - 1);
  }
  if (shard.elements && (*shard.elements < 0 || *shard.elements > TotalElements(shard))) {
    return "has elements=" + to_string(*shard.elements) + "; with the shape " +
           FormatShape(shard.shape) + " it must be from 0 to " + to_string(TotalElements(shard));
  }
  return std::nullopt;
}

int64_t EvenSlots(const Shard& shard) {
  return (TotalElements(shard) + shard.shard_world - 1) / shard.shard_world;
}

}  // namespace

std::optional<std::string> CheckShards(std::span<const Shard> shards) {
  if (shards.size() > limits::kShardsPerRank) {
    return "more than " + to_string(limits::kShardsPerRank) +
           " shards are declared, which is the limit for a rank";
  }
  std::unordered_set<std::string_view> names(shards.size());
  for (const Shard& shard : shards) {
    if (auto problem = CheckName("partition name", shard.name, limits::kPartitionNameBytes)) {
      return problem;
    }
    if (!names.insert(shard.name).second) {
      return "partition " + Quote(shard.name) +
             " is declared twice. Declare a tied parameter once, and give different slices "
             "different names";
    }
    if (auto problem = CheckFields(shard)) return "partition " + Quote(shard.name) + " " + *problem;
  }
  return std::nullopt;
}

int64_t TotalElements(const Shard& shard) {
  int64_t total = 1;
  for (const int64_t extent : shard.shape) total *= extent;
  return total;
}

int64_t OwnedElements(const Shard& shard) {
  if (shard.elements) return *shard.elements;
  const int64_t slots = EvenSlots(shard);
  return std::clamp<int64_t>(TotalElements(shard) - shard.shard_rank * slots, 0, slots);
}

int64_t Slots(const Shard& shard) { return std::max(EvenSlots(shard), OwnedElements(shard)); }

int64_t FlatFirst(const Shard& shard) { return shard.shard_rank * EvenSlots(shard); }

}  // namespace gradcoord
