#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "gradcoord/core/error.h"

namespace gradcoord {

// What GRADCOORD_THREADS asks for, if it is set. A bad value is an error of the kind `refusal`.
absl::StatusOr<std::optional<int>> ThreadsOverride(ErrorKind refusal);

}  // namespace gradcoord
