#pragma once

#include "options.h"

namespace gradcoord::cli {

// `gradcoord serve`. Returns the exit code.
int Serve(const CoordinatorOptions& options);

}  // namespace gradcoord::cli
