#pragma once

#include <sys/types.h>

#include <string>

#include "options.h"

namespace gradcoord::cli {

struct Spawned {
  pid_t pid = -1;
  int error = 0;  // An errno if the program did not start.
};

// Starts one rank in a session of its own, and returns once its program is running. It dies
// with the caller, which must have no other thread.
Spawned SpawnWorker(const RunOptions& options, const std::string& program,
                    const std::string& address, int master_port, int rank);

}  // namespace gradcoord::cli
