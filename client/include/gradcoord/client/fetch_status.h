#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "gradcoord/client/options.h"
#include "gradcoord/v1/status.pb.h"

namespace gradcoord::client {

// Asks the coordinator about one job, or if `job` is empty about all that the token allows. It uses
// the options' address, job, timeout, token and TLS. Of several coordinators the leader answers,
// found through a standby if need be; a standby's own reply comes only if no leader does.
absl::StatusOr<v1::StatusReply> FetchStatus(const JobOptions& options);

// The same, without TLS.
absl::StatusOr<v1::StatusReply> FetchStatus(const std::string& address, const std::string& job,
                                            std::chrono::milliseconds timeout,
                                            std::string_view token = {});

}  // namespace gradcoord::client
