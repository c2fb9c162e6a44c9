#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gradcoord/worker/job.h"

// How an epoch's code says that it failed. An error that carries a gradcoord::Error ends the epoch,
// and the process may rejoin. Any other ends the process.
namespace gradcoord::trainer {

// The same words, as an error that ends the process.
absl::Status Final(const absl::Status& status);

// For a fault of this rank's own. Tells the other ranks, and returns the cause, which this one
// knows better than the coordinator does. But a rank that has been replaced meets faults that mean
// nothing, and gets MembershipChanged.
absl::Status FailJob(Job& job, const absl::Status& cause);

// For an engine's error. Returns the coordinator's account: such an error is usually the symptom
// of another rank's death, and only the coordinator knows whose.
absl::Status AbortJob(Job& job, const absl::Status& cause);

// For ranks that have gathered values which should be equal, and are not. Those that agree with a
// holder of the state may go on without the rest. If there is no holder, `problem` ends them all.
absl::Status FailOnDifference(const Job& job, std::span<const std::vector<double>> ranks,
                              const std::string& problem);

FailureSource SourceOf(const absl::Status& failure);

bool IsKind(const absl::Status& status, ErrorKind kind);

}  // namespace gradcoord::trainer
