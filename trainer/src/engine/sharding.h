#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gradcoord/core/shard.h"
#include "model/parameter.h"

namespace gradcoord::trainer {

// A rank's place in the job. Consecutive ranks hold one replica of the model between them.
struct Placement {
  int rank = 0;
  int world_size = 1;
  int replicas = 1;  // Divides world_size.

  int shard_world() const { return world_size / replicas; }
  int shard_rank() const { return rank % shard_world(); }
  int replica() const { return rank / shard_world(); }
};

// The fewest replicas, from `wanted` up, that divide the world size; at most one for each rank.
int FitReplicas(int wanted, int world_size);

// Splits each parameter under the flat rule. A slice is what one rank holds: its shard of each
// parameter in turn, padded, so that all slices have one size and travel in one collective. An
// epoch makes one and lends it out. It never changes, so any thread may read it.
class Sharding {
 public:
  Sharding(std::span<const Parameter> parameters, Placement placement);

  const Placement& placement() const { return placement_; }

  // What this rank declares.
  const std::vector<Shard>& shards() const { return shards_; }

  int64_t whole_size() const { return runs_.back().in_whole + runs_.back().size; }
  int64_t slice_size() const { return offsets_.back(); }

  // The part of a slice that belongs to shards()[index], with its padding.
  std::span<float> ShardOf(std::span<float> slice, size_t index) const;

  // From the whole model to the slices of one replica, back to back and padded with zeros. Each
  // slice is followed by `spare` more zeros.
  void Split(std::span<const float> whole, std::span<float> slices, int spare = 0) const;
  // The reverse, with none spare.
  void Join(std::span<const float> slices, std::span<float> whole) const;

  // This rank's slice of the whole model.
  std::vector<float> OwnSlice(std::span<const float> whole) const;
  // The reverse, with zeros for the elements of other slices.
  void PlaceSlice(std::span<const float> slice, std::span<float> whole) const;

 private:
  // One shard's owned elements, as offsets into the whole model and into the slices.
  struct Run {
    int64_t in_whole;
    int64_t in_slices;
    int64_t size;
  };

  Placement placement_;
  std::vector<Shard> shards_;
  std::vector<int64_t> offsets_ = {0};  // Where each shard starts in a slice, then its end.
  std::vector<Run> runs_;
};

}  // namespace gradcoord::trainer
