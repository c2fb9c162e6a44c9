#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "gradcoord/client/options.h"

namespace gradcoord {

// Fills in the credentials that are empty from GRADCOORD_TOKEN, GRADCOORD_TOKEN_FILE, and
// GRADCOORD_TLS_CA, _CERT, _KEY and _SERVER_NAME. AuthError if they cannot then be used.
absl::Status CredentialsFromEnvironment(JobOptions& options);

// This process's place among the ranks of its host, if its launcher gives one.
absl::StatusOr<std::optional<int>> LocalRankFromEnvironment();

}  // namespace gradcoord
