#pragma once

#include <string>

// Standard error for a thread that must never wait: the coordinator's serves every job. Any thread
// may call these.
//
// spdlog's own queue bounds its messages and not their bytes, cannot be drained with a time limit,
// and holds up the exit for as long as nothing reads the log.
namespace gradcoord::cli {

// Hands `line` to a thread that writes it. If 1 MiB is already waiting, the line is dropped, and a
// count of such lines is written later.
void QueueLogLine(std::string line);

// Waits until the queue is written, or for a second if nothing reads it.
void DrainLogQueue();

}  // namespace gradcoord::cli
