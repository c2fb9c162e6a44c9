#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include "absl/status/statusor.h"
#include "checkpoint/checkpoint_format.h"
#include "gradcoord/worker/checkpoint_folder.h"

// The directory that holds a run's checkpoint. The checkpoint is the manifest and the shards that
// it names, so replacing the manifest moves from one to the next at once.
//
// These make no rounds: the Checkpointer does. Those that take a CheckpointFolder are for rank 0,
// once it has fenced the folder and has a claim.
namespace gradcoord::trainer {

// Whether a checkpoint in `directory` may replace or remove `file`. Neither need exist yet.
bool IsCheckpointFile(const std::filesystem::path& directory, const std::filesystem::path& file);

struct Checkpoint {
  CheckpointId id;
  TrainingState state;  // Of the whole model, however it was sharded.
};

// Checks the manifest. Only if it is of a step after `held`, checks every shard and gives the
// state.
absl::StatusOr<Checkpoint> LoadCheckpoint(const std::filesystem::path& directory,
                                          std::span<const Shard> parameters, const Recipe& recipe,
                                          int64_t held = 0);

// Gives a new directory a manifest of step 0, so shards without a manifest are never the trace of a
// crash, and are refused.
absl::Status EnsureManifest(const CheckpointFolder& folder, uint64_t attempt);

// Once every shard that `manifest` names is written.
absl::Status PublishManifest(const CheckpointFolder& folder, const Manifest& manifest);

// Removes the worker's own shards that the manifest on disk does not name. What cannot be removed
// is left for the next time.
void SweepShards(const CheckpointFolder& folder);

}  // namespace gradcoord::trainer
