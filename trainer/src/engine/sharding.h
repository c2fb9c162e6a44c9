#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gradcoord/core/shard.h"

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
// parameter in turn, padded, so that all slices have one size and travel in one collective. The
// model and each epoch have one. It never changes, so any thread may read it.
class Sharding {
 public:
  // Each of `parameters` is whole. With the default placement, so is the one slice.
  Sharding(std::span<const Shard> parameters, Placement placement);

  const Placement& placement() const { return placement_; }

  // What this rank declares.
  const std::vector<Shard>& shards() const { return shards_; }

  int64_t whole_size() const { return in_whole_.back(); }
  int64_t slice_size() const { return in_slice_.back(); }

  // The part of a slice that belongs to shards()[index], with its padding.
  template <typename Element>
  std::span<Element> ShardOf(std::span<Element> slice, size_t index) const {
    return slice.subspan(in_slice_[index], in_slice_[index + 1] - in_slice_[index]);
  }

  // Fills `slice` with that of `shard_rank`, padded with zeros.
  void Take(std::span<const float> whole, int shard_rank, std::span<float> slice) const;
  // The reverse. The elements of other slices stay as they are.
  void Put(std::span<const float> slice, int shard_rank, std::span<float> whole) const;

 private:
  // Where that rank's elements of shards()[index] start in the whole model.
  int64_t Start(size_t index, int shard_rank) const;

  Placement placement_;
  std::vector<Shard> shards_;
  std::vector<int64_t> in_whole_ = {0};  // Where each parameter starts, and then the end.
  std::vector<int64_t> in_slice_ = {0};
};

}  // namespace gradcoord::trainer
