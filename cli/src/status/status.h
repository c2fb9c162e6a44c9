#pragma once

#include "options.h"

namespace gradcoord::cli {

// `gradcoord status`. Returns the exit code.
int ShowStatus(const StatusOptions& options);

}  // namespace gradcoord::cli
