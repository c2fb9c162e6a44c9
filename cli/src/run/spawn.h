#pragma once

#include <string>

#include "options.h"
#include "run/outcome.h"

namespace gradcoord::cli {

// Starts one rank in a session of its own, and returns once its program is running. It dies
// with the caller, which must have no other thread.
WorkerStatus SpawnWorker(const RunOptions& options, const std::string& program,
                         const std::string& address, int master_port, int rank);

}  // namespace gradcoord::cli
