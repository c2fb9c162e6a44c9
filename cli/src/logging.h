#pragma once

#include "options.h"

namespace gradcoord::cli {

enum class LogStyle {
  kService,        // Whole messages, with the date and time.
  kBesideWorkers,  // Cut short unless more was asked for, since workers get them whole.
};

// Sends the coordinator's log to standard error. Call DrainLogQueue before the process ends.
void SetUpLogging(LogLevel level, LogStyle style);

}  // namespace gradcoord::cli
