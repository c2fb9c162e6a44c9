#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "absl/status/status.h"

// The command's own messages, apart from the coordinator's log, and its exit codes. Any thread may
// write one.
namespace gradcoord::cli {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;

// What begins a message: on a terminal, the codes that erase a worker's unfinished progress line.
const char* LineStart();

// From now on, messages are JSON objects with a time and a level. Call it before any thread starts.
void UseJsonLines();

// "gradcoord: " and `message`, or the JSON, with a line end.
std::string MessageLine(
    std::string_view level, const std::string& message,
    std::chrono::system_clock::time_point time = std::chrono::system_clock::now());

// Writes that to standard error in one piece, so that workers that share the stream cannot split
// it.
void Say(const std::string& message);
void Warn(const std::string& message);

// Says what is wrong, and returns kExitFailure.
int Fail(const std::string& message);
inline int Fail(const absl::Status& status) { return Fail(std::string{status.message()}); }

}  // namespace gradcoord::cli
