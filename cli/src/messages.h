#pragma once

#include <string>

#include "absl/status/status.h"

namespace gradcoord::cli {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;

// What begins a message: on a terminal, the codes that erase a worker's unfinished progress line.
const char* LineStart();

// Writes "gradcoord: " and `message` to standard error in one piece, so that workers that share the
// stream cannot split it.
void Say(const std::string& message);

// Says what is wrong, and returns kExitFailure.
int Fail(const absl::Status& status);

// The system's words for an errno value.
std::string SystemError(int number);

}  // namespace gradcoord::cli
