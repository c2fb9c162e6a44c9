#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "gradcoord/core/error.h"

// How many threads the passes get, as far as the environment says. Any thread may ask.
namespace gradcoord {

// What GRADCOORD_THREADS asks for, if it is set. A bad value is an error of the kind `refusal`.
absl::StatusOr<std::optional<int>> ThreadsOverride(ErrorKind refusal);

// For work outside a job: that, or else this process's share of the cores among the launcher's
// LOCAL_WORLD_SIZE.
absl::StatusOr<int> LoneThreads();

}  // namespace gradcoord
