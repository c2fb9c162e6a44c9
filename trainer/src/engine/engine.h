#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/sharding.h"

namespace gloo {
class Algorithm;
}

namespace gradcoord::trainer {

class Meshes;

// Where the ranks leave their addresses for each other. `get` waits for the key.
struct KeyStore {
  std::function<absl::Status(const std::string& key, const std::string& value)> set;
  std::function<absl::StatusOr<std::string>(const std::string& key)> get;
};

struct EngineOptions {
  KeyStore keys;
  std::string host;                     // The IP address to listen on.
  std::chrono::milliseconds timeout{};  // For connecting to the other ranks.
  // A stop request fails the call in progress and all later ones. Gloo alone would leave a rank
  // waiting on a live neighbour that is itself waiting on a dead one.
  std::stop_token failure;
};

// The tensor engine: moves parameters and gradients between ranks, over Gloo.
//
// Ranks write straight into each other's buffers, so they must meet in a round after Connect, and
// reduce between two gathers. After an error the engine is of no further use. The process must
// ignore SIGPIPE.
//
// The Trainer owns it, for one epoch. Only the main thread calls it, but any may request `failure`.
class Engine {
 public:
  explicit Engine(const Sharding& sharding);
  ~Engine();

  absl::Status Connect(const EngineOptions& options);

  // Assembles the whole model from the slices of this rank's replica.
  absl::Status Gather(std::span<const float> slice, std::span<float> whole);

  // Sums `whole` over all the job's ranks and gives this rank its slice of the sum. Replicas get
  // the same bits. A flag rides along, at no cost in messages: it returns whether any rank set it.
  absl::StatusOr<bool> Reduce(std::span<const float> whole, std::span<float> slice,
                              bool flag = false);

  // Gives every rank every element of an array of the model's size, bit for bit. Each element comes
  // from one rank, and the others have zero in its place.
  absl::Status Merge(std::span<float> whole);

 private:
  const Sharding& sharding_;
  std::vector<float> own_values_, values_;
  std::vector<float> own_gradients_, gradients_;  // Each slice is followed by the flag.
  std::vector<uint32_t> words_;                   // Summed as floats, a negative zero would change.

  // Null where this rank has no peer.
  std::unique_ptr<gloo::Algorithm> gather_, scatter_, sum_replicas_;
  std::vector<std::unique_ptr<gloo::Algorithm>> merges_;  // One for each mesh.

  std::unique_ptr<Meshes> meshes_;  // Last, so that Gloo stops using the buffers before they go.
};

}  // namespace gradcoord::trainer
