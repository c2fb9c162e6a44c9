#pragma once

#include <string>

// Standard error for a thread that must never wait: the coordinator's serves every job.
namespace gradcoord::cli {

// Hands `line` to a thread that writes it. If 1 MiB is already waiting, the line is dropped, and a
// count of such lines is written later.
void QueueLogLine(std::string line);

// Waits until the queue is written, or for a second if nothing reads it.
void DrainLogQueue();

}  // namespace gradcoord::cli
