#include "engine/engine.h"

#include <gloo/allgather_ring.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/reduce_scatter.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "engine/breaker.h"
#include "engine/mesh.h"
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

// The collectives are Gloo's classes, with buffers bound to connections, and not its newer
// functions. Those send from Gloo's own thread, where a write to a dead peer throws and ends the
// process.
struct Engine::State {
  explicit State(const Sharding& of)
      : sharding(of),
        own_values(of.slice_size()),
        values(of.slice_size() * of.placement().shard_world()),
        gradients((of.slice_size() + 1) * of.placement().shard_world()),
        own_gradients(of.slice_size() + 1),
        words(of.whole_size()) {}

  void Connect(const EngineOptions& options);

  Sharding sharding;
  std::vector<float> own_values, values;
  std::vector<float> gradients, own_gradients;  // Each slice is followed by the flag.
  std::vector<uint32_t> words;                  // Summed as floats, a negative zero would change.

  // Null where this rank has no peer.
  std::unique_ptr<gloo::Algorithm> gather, scatter, sum_replicas;
  std::vector<std::unique_ptr<gloo::Algorithm>> merges;  // One for each mesh.

  // Last, so that Gloo stops using the buffers before they go.
  std::optional<Breaker> breaker;
};

void Engine::State::Connect(const EngineOptions& options) {
  const Placement& at = sharding.placement();
  if (at.world_size == 1) return;
  const int slice_size = sharding.slice_size();
  breaker.emplace(options.failure, options.timeout);
  const auto device = gloo::transport::tcp::CreateDevice(options.host.c_str());
  const auto add_merge = [this](const std::shared_ptr<gloo::Context>& mesh) {
    merges.push_back(std::make_unique<gloo::AllreduceRingChunked<uint32_t>>(
        mesh, std::vector{words.data()}, words.size()));
  };

  if (at.shard_world() > 1) {
    const auto mesh = ConnectMesh(absl::StrCat("replica", at.replica()), at.shard_rank(),
                                  at.shard_world(), device, options.keys, *breaker);
    gather = std::make_unique<gloo::AllgatherRing<float>>(
        mesh, std::vector<const float*>{own_values.data()}, values.data(), slice_size);
    scatter = std::make_unique<gloo::ReduceScatterHalvingDoubling<float>>(
        mesh, std::vector{gradients.data()}, gradients.size(),
        std::vector<int>(at.shard_world(), slice_size + 1));
    add_merge(mesh);
  }
  if (at.replicas > 1) {
    const auto mesh = ConnectMesh(absl::StrCat("shard", at.shard_rank()), at.replica(), at.replicas,
                                  device, options.keys, *breaker);
    // It sums each chunk on one rank and copies the result. The plain ring sums on every rank, in
    // a different order on each.
    sum_replicas = std::make_unique<gloo::AllreduceRingChunked<float>>(
        mesh, std::vector{own_gradients.data()}, slice_size + 1);
    add_merge(mesh);
  }
  breaker->Connected();
}

Engine::Engine(std::unique_ptr<State> state) : state_(std::move(state)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

absl::StatusOr<Engine> Engine::Connect(const Sharding& sharding, const EngineOptions& options) {
  auto state = std::make_unique<State>(sharding);
  absl::Status status =
      Catching("connect from " + options.host + " to the other ranks, which must reach it over TCP",
               [&] { state->Connect(options); });
  if (!status.ok()) return status;
  return Engine(std::move(state));
}

absl::Status Engine::Gather(std::span<const float> slice, std::span<float> whole) {
  State& state = *state_;
  GRADCOORD_CHECK(slice.size() == state.own_values.size());
  return Catching("gather the parameters", [&] {
    if (!state.gather) return state.sharding.Join(slice, whole);
    std::copy(slice.begin(), slice.end(), state.own_values.begin());
    state.gather->run();
    state.sharding.Join(state.values, whole);
  });
}

absl::StatusOr<bool> Engine::Reduce(std::span<const float> whole, std::span<float> slice,
                                    bool flag) {
  State& state = *state_;
  const size_t stride = state.own_gradients.size();
  GRADCOORD_CHECK(slice.size() + 1 == stride);
  absl::Status status = Catching("reduce the gradients", [&] {
    state.sharding.Split(whole, state.gradients, /*spare=*/1);
    for (size_t end = stride; end <= state.gradients.size(); end += stride) {
      state.gradients[end - 1] = flag ? 1 : 0;
    }
    if (state.scatter) state.scatter->run();  // Leaves this rank's slice at the front.
    std::copy_n(state.gradients.begin(), stride, state.own_gradients.begin());
    if (state.sum_replicas) state.sum_replicas->run();
    std::copy_n(state.own_gradients.begin(), slice.size(), slice.begin());
  });
  if (!status.ok()) return status;
  return state.own_gradients.back() != 0;
}

absl::Status Engine::Merge(std::span<float> whole) {
  State& state = *state_;
  GRADCOORD_CHECK(whole.size() == state.words.size());
  return Catching("move the state", [&] {
    std::memcpy(state.words.data(), whole.data(), whole.size_bytes());
    for (const auto& merge : state.merges) merge->run();
    std::memcpy(whole.data(), state.words.data(), whole.size_bytes());
  });
}

}  // namespace gradcoord::trainer
