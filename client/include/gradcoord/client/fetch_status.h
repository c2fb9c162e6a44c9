#pragma once

#include "absl/status/statusor.h"
#include "gradcoord/client/options.h"
#include "gradcoord/v1/status.pb.h"

namespace gradcoord::client {

// Asks the coordinator about one job, or if `job` is empty about all that the token allows. It uses
// the options' address, job, timeout, token and TLS. Of several coordinators the leader answers,
// found through a standby if need be; a standby's own reply comes only if no leader does.
absl::StatusOr<v1::StatusReply> FetchStatus(const JobOptions& options, bool stacks = false);

// Sends the request, for the options' job, to the leader. A refusal is returned as an error.
absl::StatusOr<v1::DrainReply> Drain(const JobOptions& options, v1::DrainRequest request);

}  // namespace gradcoord::client
