#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/checkpoint_format.h"
#include "checkpoint/directory_claim.h"
#include "engine/sharding.h"

namespace gradcoord::trainer {

// One rank's view of the directory that holds a run's checkpoint. The checkpoint is the manifest
// and the shards that it names, so replacing the manifest moves from one to the next at once.
//
// It makes no rounds. The caller puts one after BeginClaim, one after CompleteClaim, and one
// between each rank's WriteSlice and rank 0's Publish.
//
// An epoch's Checkpointer owns one, and a worker that waits to join reads through another. Each is
// for one thread at a time.
class CheckpointDirectory {
 public:
  struct Loaded {
    CheckpointId id;
    TrainingState state;  // Empty unless the step is after the one given to Load.
  };

  // Creates the directory if need be, and refuses one that this process may not write.
  static absl::Status Make(const std::filesystem::path& path);

  // Whether a checkpoint in `directory` may replace or remove `file`. Neither need exist yet.
  static bool Reserves(const std::filesystem::path& directory, const std::filesystem::path& file);

  CheckpointDirectory(std::filesystem::path path, std::vector<Parameter> parameters,
                      Placement placement, const Recipe& recipe)
      : path_(std::move(path)),
        parameters_(std::move(parameters)),
        placement_(placement),
        recipe_(recipe) {}

  // For rank 0, before anything else: keeps other jobs out for as long as this object lives.
  absl::Status BeginClaim(const Claimant& claimant);

  // For rank 0: from now on no earlier epoch can publish or sweep. Gives a new directory a manifest
  // of step 0, so shards without a manifest are never the trace of a crash, and are refused.
  absl::Status CompleteClaim(uint64_t attempt);

  // Checks the manifest. If it is of a step after `held`, checks every file, and returns this
  // rank's slice however the checkpoint was sharded.
  absl::StatusOr<Loaded> Load(int64_t held = 0) const;

  // Writes a small file and removes it.
  absl::Status TryWriting(uint64_t attempt) const;

  // Replicas are equal, so only the first writes.
  absl::Status WriteSlice(uint64_t attempt, const TrainingState& state) const;

  // For rank 0, once every rank has written its slice of this step.
  absl::Status Publish(uint64_t attempt, const TrainingState& state) const;

  // For rank 0: removes the worker's own files that the manifest on disk does not name. What
  // cannot be removed is left for the next time.
  void Sweep() const;

 private:
  static constexpr const char* kManifestName = "manifest.gcd";

  absl::Status Replace(const Manifest& manifest) const;
  absl::StatusOr<TrainingState> Reshard(const Manifest& manifest) const;
  std::filesystem::path ManifestPath() const { return path_ / kManifestName; }

  std::filesystem::path path_;
  std::vector<Parameter> parameters_;
  Placement placement_;
  Recipe recipe_;
  std::unique_ptr<DirectoryClaim> claim_;  // Rank 0's.
};

}  // namespace gradcoord::trainer
