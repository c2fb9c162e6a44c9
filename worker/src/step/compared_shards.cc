#include "step/compared_shards.h"

#include "gradcoord/core/sketch.h"
#include "gradcoord/proto/repeated.h"

namespace gradcoord::worker {
namespace {

// Sparse copies are equal if their rows and their values are.
uint64_t ChecksumOf(const Binding& binding, std::span<const kernels::TensorStats> stats, size_t i) {
  return stats[i].checksum == 0 ? 0 : stats[i].checksum + binding.row_hashes()[i];
}

}  // namespace

ComparedShards::ComparedShards(std::span<const Shard> shards, const v1::Declared& declared)
    : declared_(declared) {
  int compared = 0;
  for (const Shard& shard : shards) {
    places_.push_back(IsCompared(shard) ? Place{compared++, FlatFirst(shard)}
                                        : Place{-1, kernels::Backend::kNoChecksum});
  }
  firsts_.reserve(shards.size());
}

std::span<const int64_t> ComparedShards::Firsts(const Binding& binding) {
  firsts_.clear();
  for (const int shard : binding.shard_indices()) firsts_.push_back(places_[shard].first);
  return firsts_;
}

void ComparedShards::Summarise(const Binding& binding, Stats stats, v1::Step& step) const {
  for (size_t i = 0; i < stats.size(); ++i) {
    const int slot = places_[binding.shard_indices()[i]].slot;
    if (slot < 0) continue;
    const uint64_t squares = sketch::Residue(stats[i].squares);
    step.set_sketch(
        sketch::Add(step.sketch(), sketch::Multiply(declared_.sketch_weights(slot), squares)));
    step.set_checksum(step.checksum() +
                      declared_.checksum_weights(slot) * ChecksumOf(binding, stats, i));
  }
}

void ComparedShards::Itemise(const Binding& binding, Stats stats, Project project,
                             v1::ShardSums& sums) const {
  const int count = declared_.sketch_weights_size();
  // New signs each time, so that no difference stays hidden by cancelling itself.
  const uint64_t salt = sketch::Mix(sums.round().sequence());
  std::vector<sketch::Projection> projections(stats.size());
  // If a GPU fails, the empty lists fail the step in this rank's name.
  if (!project(salt, projections)) return;

  // A copy with no gradient keeps its zeros.
  proto::Pad(sums.mutable_mantissas(), count);
  proto::Pad(sums.mutable_exponents(), count);
  proto::Pad(sums.mutable_checksums(), count);
  proto::Pad(sums.mutable_orders(), count);
  proto::Pad(sums.mutable_directions(), count * sketch::kBuckets);
  for (size_t i = 0; i < stats.size(); ++i) {
    const int slot = places_[binding.shard_indices()[i]].slot;
    const WideFloat squares = slot < 0 ? WideFloat() : stats[i].squares.Magnitude();
    if (squares.is_zero()) continue;
    sums.set_mantissas(slot, squares.mantissa());
    sums.set_exponents(slot, squares.exponent());
    sums.set_checksums(slot, ChecksumOf(binding, stats, i));
    sums.set_orders(slot, binding.orders()[i]);
    const double norm = squares.Sqrt().ToDouble();
    for (int b = 0; b < sketch::kBuckets; ++b) {
      sums.set_directions(slot * sketch::kBuckets + b,
                          static_cast<float>(projections[i].sums[b] / norm));
    }
  }
}

}  // namespace gradcoord::worker
