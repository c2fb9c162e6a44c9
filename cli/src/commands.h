#pragma once

#include "options.h"

// `gradcoord serve`, `run` and `status`. Each returns the exit code. The main thread calls one of
// them, before any other thread has started.
namespace gradcoord::cli {

int Serve(const CoordinatorOptions& options);
int Run(const RunOptions& options);
int ShowStatus(const StatusOptions& options);

}  // namespace gradcoord::cli
