#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/client/options.h"

// What the process's environment says. Any thread may ask, while none changes the environment.
namespace gradcoord {

// Without white space around it, or a byte order mark from a file. Empty if it is not set.
std::string Variable(const char* name);

// As OptionsFromEnvironment, without a launcher's rank and world size.
JobOptions DefaultOptions();

// This process's place among the ranks of its host, if its launcher gives one.
absl::StatusOr<std::optional<int>> LocalRankFromEnvironment();

}  // namespace gradcoord
