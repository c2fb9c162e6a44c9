#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "model/adamw.h"
#include "model/parameter.h"
#include "settings.h"

// The two kinds of file in a checkpoint (docs/reference-worker.md). Errors name the file.
namespace gradcoord::trainer {

// A rank's slice of all that lasts from one step to the next.
struct TrainingState {
  int64_t step = 0;  // The last that was taken.
  std::vector<float> values;
  AdamWState optimizer;

  bool operator==(const TrainingState&) const = default;
};

// Pointers to a TrainingState's three arrays.
template <typename State>
auto ArraysOf(State& state) {
  return std::array{&state.values, &state.optimizer.mean, &state.optimizer.mean_square};
}

// Tells a checkpoint from every other. Step 0 is that of a run which has saved nothing yet.
struct CheckpointId {
  int64_t step = 0;
  uint64_t attempt = 0;  // Random, and new in each epoch.

  bool operator==(const CheckpointId&) const = default;
};

struct ShardId {
  CheckpointId checkpoint;
  int64_t index = 0;

  bool operator==(const ShardId&) const = default;
};

std::string ShardName(const ShardId& id);

// Nothing unless ShardName gives exactly `name`.
std::optional<ShardId> ParseShardName(const std::string& name);

struct Manifest {
  CheckpointId id;
  int64_t shards = 0;
  int64_t updates = 0;  // The optimizer's: fewer than the steps if some were skipped.
  Recipe recipe{};
  std::string model;  // As DescribeModel gives it.
};

// The parameters' names and shapes.
std::string DescribeModel(std::span<const Parameter> parameters);

absl::Status WriteManifest(const std::filesystem::path& path, const Manifest& manifest);
absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& path);

// Takes the state's three arrays, whose counters belong to the manifest.
absl::Status WriteShard(const std::filesystem::path& path, const ShardId& id,
                        const TrainingState& state);

// Returns the three arrays. Refuses any shard but `id`, and any length but `elements` if given.
absl::StatusOr<TrainingState> ReadShard(const std::filesystem::path& path, const ShardId& id,
                                        std::optional<int64_t> elements);

}  // namespace gradcoord::trainer
