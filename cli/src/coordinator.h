#pragma once

#include <memory>

#include "gradcoord/server/server.h"
#include "logging.h"
#include "options.h"

namespace gradcoord::cli {

// Readies this process to be a coordinator and starts one, or says why it cannot and returns null.
// Threads run from here on, so fork and block signals first.
std::unique_ptr<server::Server> StartCoordinator(const CoordinatorOptions& options, LogStyle style);

}  // namespace gradcoord::cli
