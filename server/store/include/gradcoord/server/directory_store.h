#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/server/store.h"

namespace gradcoord::server {

// A Store in a directory, which is made if it is missing. Any number of processes may share it.
// Fails if nothing can be written there. Across machines, the file system needs atomic renames,
// flock, and no stale caching of names.
//
//   lease                The fields store, term, holder, address and duration_us
//   jobs/NAME-HASH.job   The fields job, term and record, which is a JobRecord
//   damaged/             Records that could not be used. Nothing reads or removes them.
//   holders/             A leader keeps its file locked, so a free one shows that it has died.
//   staging/             Writes in progress
absl::StatusOr<std::unique_ptr<Store>> OpenDirectoryStore(const std::string& directory);

}  // namespace gradcoord::server
