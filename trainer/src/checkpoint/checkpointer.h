#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "checkpoint/checkpoint_directory.h"
#include "gradcoord/worker/job.h"

namespace gradcoord::trainer {

// The rounds that make the ranks' files one checkpoint. Every rank makes each call, and one rank's
// error reaches all of them, in that call or in their next round. RunEpoch owns it, and only the
// main thread uses it.
class Checkpointer {
 public:
  Checkpointer(Job& job, uint64_t job_hash, CheckpointDirectory directory)
      : job_(job), job_hash_(job_hash), directory_(std::move(directory)) {}

  // Takes the directory from any earlier epoch. Returns this rank's slice of the checkpoint, if it
  // is of a step after `held`. Call it first. A checkpoint that is refused stays as it was.
  absl::StatusOr<std::optional<TrainingState>> Resume(int64_t held);

  // One round. Until it ends, on any rank and for any reason, the last checkpoint stands.
  absl::Status Save(const TrainingState& state);

  int64_t step() const { return step_; }  // The checkpoint's.

 private:
  absl::Status StartAttempt();
  absl::Status CheckSame(const CheckpointId& id);

  Job& job_;
  uint64_t job_hash_;
  CheckpointDirectory directory_;
  uint64_t attempt_ = 0;
  int64_t step_ = 0;
};

}  // namespace gradcoord::trainer
