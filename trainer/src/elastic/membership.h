#pragma once

#include "absl/status/statusor.h"
#include "elastic/epoch.h"
#include "gradcoord/client/options.h"

namespace gradcoord::trainer {

// Joins the job, and trains in one epoch after another for as long as it has a use for this
// process. Never returns kChanged. It sets the options' callbacks.
absl::StatusOr<Ending> JoinAndTrain(JobOptions options, Worker& worker);

}  // namespace gradcoord::trainer
