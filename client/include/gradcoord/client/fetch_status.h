#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "gradcoord/v1/status.pb.h"

namespace gradcoord::client {

// Asks the coordinator at HOST:PORT about one job, or about all if `job` is empty.
absl::StatusOr<v1::StatusReply> FetchStatus(const std::string& address, const std::string& job,
                                            std::chrono::milliseconds timeout,
                                            std::string_view token = {});

}  // namespace gradcoord::client
