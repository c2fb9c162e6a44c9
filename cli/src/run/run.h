#pragma once

#include "options.h"

namespace gradcoord::cli {

// `gradcoord run`. Returns the exit code. Call it before any thread has started.
int Run(const RunOptions& options);

}  // namespace gradcoord::cli
