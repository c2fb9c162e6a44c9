#pragma once

#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "gradcoord/trainer/checkpoint_directory.h"
#include "gradcoord/worker/job.h"

namespace gradcoord::trainer {

// The rounds that make the ranks' files one checkpoint. Every rank makes each call, and one rank's
// error reaches all of them, in that call or in their next round.
class Checkpointer {
 public:
  Checkpointer(Job& job, CheckpointDirectory directory)
      : job_(job), directory_(std::move(directory)) {}

  // Replaces `state` with this rank's slice of the checkpoint, if there is one. Call it first. A
  // checkpoint that is refused stays as it was.
  absl::Status Resume(TrainingState& state);

  // One round. Until it ends, on any rank and for any reason, the last checkpoint stands.
  absl::Status Save(const TrainingState& state);

 private:
  absl::Status StartAttempt();
  absl::Status CheckSame(const CheckpointId& id);
  absl::Status Fail(const absl::Status& cause);

  Job& job_;
  CheckpointDirectory directory_;
  uint64_t attempt_ = 0;
};

}  // namespace gradcoord::trainer
