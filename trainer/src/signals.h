#pragma once

#include <optional>

namespace gradcoord::trainer {

// From now on SIGTERM, SIGHUP and SIGINT are only noted, for the whole process. A second SIGINT
// ends it, and a signal that it was started to ignore stays ignored.
void CatchStopSignals();

// The latest signal noted.
std::optional<int> CaughtSignal();

}  // namespace gradcoord::trainer
