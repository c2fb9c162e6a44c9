#pragma once

#include <stop_token>

#include "absl/status/statusor.h"
#include "gradcoord/client/options.h"
#include "gradcoord/worker/job.h"
#include "worker.h"

namespace gradcoord::trainer {

enum class Ending {
  kFinished,  // The run has reached --steps.
  kStopped,   // By a signal, and no rank goes on.
  kLeft,      // By a signal, and others go on.
  kChanged,   // The members are to change, and this one stays.
};

// Finds the state, and trains from it until the epoch ends. Whether or not it fails (failure.h),
// `worker.held` is then what this process can give to the next. The job's on_failure must
// request `failure`.
//
// The state is the members' newest, if they hold every shard of it and the checkpoint is not newer.
// Otherwise it is the checkpoint, or else the starting parameters. A step is saved only once its
// parameters have given a finite gradient, so a run that diverges keeps a usable checkpoint.
absl::StatusOr<Ending> RunEpoch(Job& job, Worker& worker, const std::stop_token& failure);

// Joins the job, and trains in one epoch after another for as long as it has a use for this
// process. Never returns kChanged. It sets the options' callbacks. It gives up after three epochs
// in a row that fail with no member lost, or six if it has taken a step.
absl::StatusOr<Ending> JoinAndTrain(JobOptions options, Worker& worker);

}  // namespace gradcoord::trainer
