#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/core/shard.h"
#include "model/adamw.h"
#include "settings.h"

// The two kinds of SavedFile in a checkpoint, both at version 1. Errors name the file.
//
//   manifest.gcd                   Kind "checkpoint": the Counters, the Recipe, and the model as
//                                  text
//   shard-STEP-ATTEMPT-INDEX.gcd   Kind "checkpoint shard": the ShardId, and in float32 the
//                                  parameters, AdamW's mean and its mean square
//
// The structs are written as they lie in memory. Each array has the shard's piece of every
// parameter in turn, padded with zeros. tests/data/checkpoint-v1 is an example.
namespace gradcoord::trainer {

inline constexpr char kManifestName[] = "manifest.gcd";
inline constexpr char kShareTheDirectory[] =
    "Every rank's --checkpoint must be one shared directory";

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

struct Counters {
  CheckpointId id;
  int64_t shards = 0;
  int64_t updates = 0;
};

struct Manifest {
  Counters counters;
  Recipe recipe{};
  std::string model;  // As DescribeModel gives it.
};

// The parameters' names and shapes.
std::string DescribeModel(std::span<const Shard> parameters);

absl::Status WriteManifest(const std::filesystem::path& directory, const Manifest& manifest);
absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& directory);

// Takes the slice's three arrays, whose counters belong to the manifest.
absl::Status WriteShard(const std::filesystem::path& directory, const ShardId& id,
                        const TrainingState& slice);

// Returns the three arrays. Refuses any shard but `id`, and any length but `elements` if given.
absl::StatusOr<TrainingState> ReadShard(const std::filesystem::path& directory, const ShardId& id,
                                        std::optional<int64_t> elements);

}  // namespace gradcoord::trainer
