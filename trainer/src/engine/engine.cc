#include "engine/engine.h"

#include <gloo/allgather_ring.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/reduce_scatter.h>

#include <algorithm>
#include <cstring>
#include <exception>

#include "absl/strings/str_cat.h"
#include "engine/meshes.h"
#include "gradcoord/core/check.h"

namespace gradcoord::trainer {
namespace {

// Gloo throws several unrelated types.
template <typename Work>
absl::Status Catching(const std::string& action, const Work& work) {
  try {
    work();
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return absl::UnavailableError(absl::StrCat("Gloo could not ", action, ": ", error.what()));
  }
}

}  // namespace

Engine::Engine(const Sharding& sharding)
    : sharding_(sharding),
      own_values_(sharding.slice_size()),
      values_(own_values_.size() * sharding.placement().shard_world()),
      own_gradients_(sharding.slice_size() + 1),
      gradients_(own_gradients_.size() * sharding.placement().shard_world()),
      words_(sharding.whole_size()) {}

Engine::~Engine() = default;

// The collectives are Gloo's classes, with buffers bound to connections, and not its newer
// functions. Those send from Gloo's own thread, where a write to a dead peer throws and ends the
// process.
absl::Status Engine::Connect(const EngineOptions& options) {
  const Placement& at = sharding_.placement();
  if (at.world_size == 1) return absl::OkStatus();
  const auto connect = [&] {
    const int slice_size = sharding_.slice_size();
    meshes_ = std::make_unique<Meshes>(options);
    const auto add_merge = [this](const std::shared_ptr<gloo::Context>& mesh) {
      merges_.push_back(std::make_unique<gloo::AllreduceRingChunked<uint32_t>>(
          mesh, std::vector{words_.data()}, words_.size()));
    };

    if (at.shard_world() > 1) {
      const auto mesh = meshes_->Connect(absl::StrCat("replica", at.replica()), at.shard_rank(),
                                         at.shard_world(), options.keys);
      gather_ = std::make_unique<gloo::AllgatherRing<float>>(
          mesh, std::vector<const float*>{own_values_.data()}, values_.data(), slice_size);
      scatter_ = std::make_unique<gloo::ReduceScatterHalvingDoubling<float>>(
          mesh, std::vector{gradients_.data()}, gradients_.size(),
          std::vector<int>(at.shard_world(), slice_size + 1));
      add_merge(mesh);
    }
    if (at.replicas > 1) {
      const auto mesh = meshes_->Connect(absl::StrCat("shard", at.shard_rank()), at.replica(),
                                         at.replicas, options.keys);
      // It sums each chunk on one rank and copies the result. The plain ring sums on every rank, in
      // a different order on each.
      sum_replicas_ = std::make_unique<gloo::AllreduceRingChunked<float>>(
          mesh, std::vector{own_gradients_.data()}, slice_size + 1);
      add_merge(mesh);
    }
    meshes_->Connected();
  };
  return Catching(
      "connect from " + options.host + " to the other ranks, which must reach it over TCP",
      connect);
}

absl::Status Engine::Gather(std::span<const float> slice, std::span<float> whole) {
  GRADCOORD_CHECK(slice.size() == own_values_.size());
  return Catching("gather the parameters", [&] {
    if (!gather_) return sharding_.Put(slice, 0, whole);
    std::ranges::copy(slice, own_values_.begin());
    gather_->run();
    for (int rank = 0; rank < sharding_.placement().shard_world(); ++rank) {
      sharding_.Put({&values_[rank * slice.size()], slice.size()}, rank, whole);
    }
  });
}

absl::StatusOr<bool> Engine::Reduce(std::span<const float> whole, std::span<float> slice,
                                    bool flag) {
  const size_t stride = own_gradients_.size();
  GRADCOORD_CHECK(slice.size() + 1 == stride);
  for (int rank = 0; rank < sharding_.placement().shard_world(); ++rank) {
    sharding_.Take(whole, rank, {&gradients_[rank * stride], slice.size()});
    gradients_[rank * stride + slice.size()] = flag ? 1 : 0;
  }
  absl::Status status = Catching("reduce the gradients", [&] {
    if (scatter_) scatter_->run();  // Leaves this rank's slice at the front.
    std::copy_n(gradients_.begin(), stride, own_gradients_.begin());
    if (sum_replicas_) sum_replicas_->run();
    std::copy_n(own_gradients_.begin(), slice.size(), slice.begin());
  });
  if (!status.ok()) return status;
  return own_gradients_.back() != 0;
}

absl::Status Engine::Merge(std::span<float> whole) {
  GRADCOORD_CHECK(whole.size() == words_.size());
  return Catching("move the state", [&] {
    std::memcpy(words_.data(), whole.data(), whole.size_bytes());
    for (const auto& merge : merges_) merge->run();
    std::memcpy(whole.data(), words_.data(), whole.size_bytes());
  });
}

}  // namespace gradcoord::trainer
