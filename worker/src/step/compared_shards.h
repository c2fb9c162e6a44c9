#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "gradcoord/kernels/backend.h"
#include "gradcoord/v1/round.pb.h"
#include "step/binding.h"

namespace gradcoord::worker {

// A rank's side of the check of copies: two words in each step, and the details if the coordinator
// asks. Its StepRound owns it. `stats` are those of the binding's gradients.
class ComparedShards {
 public:
  using Stats = std::span<const kernels::TensorStats>;
  // Reads the gradients again, and sets the projection of each that has a checksum, with `salt`
  // added to its positions. Returns false if a GPU has failed.
  using Project = absl::FunctionRef<bool(uint64_t salt, std::span<sketch::Projection> projections)>;

  // `declared` has weights for each compared shard.
  ComparedShards(std::span<const Shard> shards, const v1::Declared& declared);

  // For the read pass, which then takes the checksums.
  std::span<const int64_t> Firsts(const Binding& binding);

  void Summarise(const Binding& binding, Stats stats, v1::Step& step) const;

  void Itemise(const Binding& binding, Stats stats, Project project, v1::ShardSums& sums) const;

 private:
  struct Place {
    int slot;  // Among the compared shards, or -1.
    int64_t first;
  };

  v1::Declared declared_;
  std::vector<Place> places_;  // One for each shard.
  std::vector<int64_t> firsts_;
};

}  // namespace gradcoord::worker
