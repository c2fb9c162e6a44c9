#pragma once

#include <cstdint>
#include <stop_token>

#include "absl/status/statusor.h"
#include "elastic/held_state.h"
#include "flags.h"
#include "gradcoord/worker/job.h"
#include "model/corpus.h"
#include "model/model.h"
#include "report/reporter.h"

namespace gradcoord::trainer {

// What a process keeps for as long as it lives. Only the main thread changes it.
struct Worker {
  const Flags& flags;
  const Corpus& corpus;
  Model<float>& model;
  Reporter& reporter;
  uint64_t fingerprint = 0;  // The corpus's.
  uint64_t job_hash = 0;     // See Claimant.
  HeldState held;
  int64_t steps_taken = 0;
  bool stayed_after_signal = false;  // To keep the state alive.
};

enum class Ending {
  kFinished,  // The run has reached --steps.
  kStopped,   // By a signal, and no rank goes on.
  kLeft,      // By a signal, and others go on.
  kChanged,   // The members are to change, and this one stays.
};

// Finds the state, and trains from it until the epoch ends. Whether or not it fails (failure.h),
// `worker.held` is then what this process can give to the next. The job's on_failure must
// request `failure`.
absl::StatusOr<Ending> RunEpoch(Job& job, Worker& worker, const std::stop_token& failure);

}  // namespace gradcoord::trainer
