#include "engine/sharding.h"

#include <algorithm>

#include "gradcoord/core/check.h"

namespace gradcoord::trainer {

int FitReplicas(int wanted, int world_size) {
  int replicas = std::min(wanted, world_size);
  while (world_size % replicas != 0) ++replicas;
  return replicas;
}

Sharding::Sharding(std::span<const Shard> parameters, Placement placement) : placement_(placement) {
  GRADCOORD_CHECK(placement.world_size % placement.replicas == 0);
  for (const Shard& parameter : parameters) {
    shards_.push_back({.name = parameter.name,
                       .shape = parameter.shape,
                       .shard_rank = placement.shard_rank(),
                       .shard_world = placement.shard_world(),
                       .replicas = placement.replicas});
    in_whole_.push_back(in_whole_.back() + TotalElements(parameter));
    in_slice_.push_back(in_slice_.back() + Slots(shards_.back()));
  }
}

int64_t Sharding::Start(size_t index, int shard_rank) const {
  const int64_t slots = in_slice_[index + 1] - in_slice_[index];
  return std::min(in_whole_[index] + shard_rank * slots, in_whole_[index + 1]);
}

void Sharding::Take(std::span<const float> whole, int shard_rank, std::span<float> slice) const {
  GRADCOORD_CHECK(std::ssize(whole) == whole_size() && std::ssize(slice) == slice_size());
  std::ranges::fill(slice, 0.0F);
  for (size_t i = 0; i < shards_.size(); ++i) {
    std::copy(whole.begin() + Start(i, shard_rank), whole.begin() + Start(i, shard_rank + 1),
              slice.begin() + in_slice_[i]);
  }
}

void Sharding::Put(std::span<const float> slice, int shard_rank, std::span<float> whole) const {
  GRADCOORD_CHECK(std::ssize(whole) == whole_size() && std::ssize(slice) == slice_size());
  for (size_t i = 0; i < shards_.size(); ++i) {
    const int64_t start = Start(i, shard_rank);
    std::copy_n(slice.begin() + in_slice_[i], Start(i, shard_rank + 1) - start,
                whole.begin() + start);
  }
}

}  // namespace gradcoord::trainer
