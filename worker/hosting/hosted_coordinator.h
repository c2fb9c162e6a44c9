#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/server/server.h"

namespace gradcoord::worker {

// Starts a coordinator on a free port of `ip`. It outlives the pointer until all its workers have
// left, or until FinishHosting. Dropping the pointer, on any thread, waits up to 1 s for that.
absl::StatusOr<std::shared_ptr<server::Server>> HostCoordinator(const std::string& ip,
                                                                const std::string& token);

}  // namespace gradcoord::worker
