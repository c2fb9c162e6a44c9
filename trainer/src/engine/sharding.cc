#include "engine/sharding.h"

#include <algorithm>

#include "gradcoord/core/check.h"

namespace gradcoord::trainer {

int FitReplicas(int wanted, int world_size) {
  int replicas = std::min(wanted, world_size);
  while (world_size % replicas != 0) ++replicas;
  return replicas;
}

Sharding::Sharding(std::span<const Parameter> parameters, Placement placement)
    : placement_(placement) {
  GRADCOORD_CHECK(placement.world_size % placement.replicas == 0);
  for (const Parameter& parameter : parameters) {
    shards_.push_back({.name = parameter.name,
                       .shape = parameter.shape,
                       .shard_rank = placement.shard_rank(),
                       .shard_world = placement.shard_world(),
                       .replicas = placement.replicas});
    offsets_.push_back(offsets_.back() + Slots(shards_.back()));
  }
  for (size_t index = 0; index < parameters.size(); ++index) {
    Shard shard = shards_[index];
    int64_t in_whole = parameters[index].offset;
    for (shard.shard_rank = 0; shard.shard_rank < shard.shard_world; ++shard.shard_rank) {
      const int64_t owned = OwnedElements(shard);
      runs_.push_back({in_whole, shard.shard_rank * slice_size() + offsets_[index], owned});
      in_whole += owned;
    }
  }
}

std::span<float> Sharding::ShardOf(std::span<float> slice, size_t index) const {
  return slice.subspan(offsets_[index], offsets_[index + 1] - offsets_[index]);
}

void Sharding::Split(std::span<const float> whole, std::span<float> slices, int spare) const {
  GRADCOORD_CHECK(std::ssize(slices) == (slice_size() + spare) * placement_.shard_world());
  std::fill(slices.begin(), slices.end(), 0.0F);
  for (const Run& run : runs_) {
    const int64_t start = run.in_slices + run.in_slices / slice_size() * spare;
    std::copy_n(whole.begin() + run.in_whole, run.size, slices.begin() + start);
  }
}

void Sharding::Join(std::span<const float> slices, std::span<float> whole) const {
  GRADCOORD_CHECK(std::ssize(slices) == slice_size() * placement_.shard_world());
  for (const Run& run : runs_) {
    std::copy_n(slices.begin() + run.in_slices, run.size, whole.begin() + run.in_whole);
  }
}

std::vector<float> Sharding::OwnSlice(std::span<const float> whole) const {
  std::vector<float> slices(slice_size() * placement_.shard_world());
  Split(whole, slices);
  const auto begin = slices.begin() + slice_size() * placement_.shard_rank();
  return {begin, begin + slice_size()};
}

void Sharding::PlaceSlice(std::span<const float> slice, std::span<float> whole) const {
  GRADCOORD_CHECK(std::ssize(slice) == slice_size());
  std::vector<float> slices(slice_size() * placement_.shard_world());
  std::copy(slice.begin(), slice.end(), slices.begin() + slice_size() * placement_.shard_rank());
  Join(slices, whole);
}

}  // namespace gradcoord::trainer
