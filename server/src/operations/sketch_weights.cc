#include "operations/sketch_weights.h"

#include <span>
#include <string>

#include "gradcoord/core/sketch.h"
#include "gradcoord/proto/repeated.h"

namespace gradcoord::server {
namespace {

struct Weights {
  uint64_t squares = 0;
  uint64_t checksum = 0;

  void Add(const Weights& other) {
    squares = sketch::Add(squares, other.squares);
    checksum += other.checksum;
  }
};

// Weights for one partition, from SplitMix64 seeded with the epoch and the name.
class WeightSource {
 public:
  WeightSource(uint64_t epoch, const std::string& name) : state_(epoch) {
    for (const char c : name) state_ = Mix() ^ static_cast<unsigned char>(c);
  }

  // The next of a set that must total zero; `total` is that of the earlier ones.
  Weights Next(Weights& total, bool last) {
    if (last) return {sketch::Negate(total.squares), -total.checksum};
    const uint64_t word = Mix();
    // An odd weight loses none of a checksum's bits.
    const Weights weights{1 + word % (sketch::kPrime - 1), word | 1};
    total.Add(weights);
    return weights;
  }

 private:
  uint64_t Mix() { return sketch::Mix(state_ += 0x9e3779b97f4a7c15); }

  uint64_t state_;
};

}  // namespace

std::vector<v1::Declared> SketchWeights(const Layout& layout, uint64_t epoch) {
  using Holders = std::span<const Holder>;
  std::vector<v1::Declared> members;
  members.reserve(layout.compared_counts.size());
  for (const int count : layout.compared_counts) {
    proto::Pad(members.emplace_back().mutable_sketch_weights(), count);
    proto::Pad(members.back().mutable_checksum_weights(), count);
  }

  // Holders of one shard cancel each other. The first holder of each shard also carries its
  // shard_world's weight, so that whole copies which are sharded differently cancel too.
  for (const ComparedPartition& partition : layout.compared) {
    WeightSource source(epoch, partition.name);
    Weights worlds_total;
    ForEachRun(partition.holders, &Holder::shard_world, [&](Holders world) {
      Weights extra = source.Next(worlds_total, &world.back() == &partition.holders.back());
      if (!partition.flat) extra.checksum = 0;
      ForEachRun(world, &Holder::shard_rank, [&](Holders same) {
        Weights total;
        for (const Holder& holder : same) {
          Weights weights = source.Next(total, &holder == &same.back());
          if (&holder == &same.front()) weights.Add(extra);
          members[holder.member].set_sketch_weights(holder.slot, weights.squares);
          members[holder.member].set_checksum_weights(holder.slot, weights.checksum);
        }
      });
    });
  }
  return members;
}

}  // namespace gradcoord::server
