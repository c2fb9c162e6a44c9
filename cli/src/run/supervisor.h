#pragma once

#include <array>
#include <csignal>

#include "options.h"
#include "run/outcome.h"
#include "run/worker_parent.h"

namespace gradcoord::cli {

inline constexpr std::array kSupervisedSignals = {SIGINT,  SIGTERM, SIGHUP, SIGQUIT,
                                                  SIGUSR1, SIGUSR2, SIGTSTP};

// Watches started workers, passes signals on, and decides when they must stop. Returns when no
// process is left, or when it is time to kill the rest by destroying `parent`.
Outcome Supervise(const RunOptions& options, const Descriptor& signals, WorkerParent& parent);

}  // namespace gradcoord::cli
