#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "gradcoord/core/error.h"

namespace gradcoord {

// Every call reports its failure as a status that carries a whole Error.
absl::Status ToStatus(const Error& error);

// The kind, message and ranks at fault; nothing if `status` is OK or is not gradcoord's.
std::optional<Error> ErrorOf(const absl::Status& status);

// "OrderError: " and the message, for people.
std::string Describe(const absl::Status& status);

}  // namespace gradcoord
