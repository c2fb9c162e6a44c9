#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/server/store.h"

namespace gradcoord::server {

// A Store in a directory, which is made if it is missing. Any number of processes may share it.
// Fails if nothing can be written there. docs/failover.md gives the format.
absl::StatusOr<std::unique_ptr<Store>> OpenDirectoryStore(const std::string& directory);

}  // namespace gradcoord::server
