#pragma once

#include <string>

#include "options.h"

// The coordinator's log. The main thread sets it up once, and then any thread may add to it.
namespace gradcoord::cli {

enum class LogStyle {
  kService,        // Whole messages, with the date and time.
  kJson,           // The same, as an object a line.
  kBesideWorkers,  // Cut short unless more was asked for, since workers get them whole.
};

// Sends the coordinator's log to standard error. Call DrainLogQueue before the process ends.
void SetUpLogging(LogLevel level, LogStyle style);

// Adds a line to that log.
void Log(bool warning, const std::string& text);

}  // namespace gradcoord::cli
