#pragma once

#include "options.h"

// The coordinator's log. The main thread sets it up once, and then any thread may add to it without
// ever waiting for the reader: the coordinator's serves every job.
namespace gradcoord::cli {

// Sends spdlog's default logger to standard error. If the reader falls too far behind, the oldest
// lines are dropped, and a count takes their place.
void SetUpLogging(LogLevel level, LogFormat format);

// Waits until the log is written, or for a second if nothing reads it.
void DrainLog();

}  // namespace gradcoord::cli
