#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "checkpoint/checkpoint_directory.h"
#include "engine/sharding.h"
#include "gradcoord/worker/job.h"
#include "worker.h"

namespace gradcoord::trainer {

// The rounds that make the ranks' files one checkpoint. Every rank makes each call, and one rank's
// error reaches all of them, in that call or in their next round. RunEpoch owns it, and only the
// main thread uses it.
class Checkpointer {
 public:
  Checkpointer(Job& job, const Worker& worker)
      : job_(job), worker_(worker), folder_(*worker.flags.checkpoint) {}

  // Takes the directory from any earlier epoch. Returns the checkpoint's whole state if it is of a
  // step after `held`, and otherwise an empty one of step 0. Call it first. A checkpoint that is
  // refused stays as it was. If members have the state, a disk that fails is left to Save.
  absl::StatusOr<TrainingState> Resume(int64_t held);

  // Until it ends, on any rank and for any reason, the last checkpoint stands. An elastic job has
  // its state in memory, so it outlives a disk that fails: step() then stays as it was. If every
  // rank `insists`, as there will be no later save, it first tries for ten minutes.
  absl::Status Save(const TrainingState& slice, const Placement& placement, bool insists);

  int64_t step() const { return step_; }  // The checkpoint's.

 private:
  absl::Status StartAttempt(bool may_fail);
  absl::Status TrySave(const TrainingState& slice, const Placement& placement, bool may_fail);
  // A round. Whether every rank's `status` is good, or with `may_fail` false, the job's error.
  absl::StatusOr<bool> Agree(const absl::Status& status, bool may_fail);
  absl::StatusOr<Checkpoint> Load(int64_t held, bool tries_writing) const;
  absl::Status CheckSame(const CheckpointId& id);

  Job& job_;
  const Worker& worker_;
  CheckpointFolder folder_;
  uint64_t attempt_ = 0;
  int64_t step_ = 0;
  bool has_claim_ = false;   // Without one it writes nothing.
  bool has_warned_ = false;  // Since the last save.
};

}  // namespace gradcoord::trainer
