#pragma once

#include <sys/signalfd.h>

#include <csignal>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/core/descriptor.h"

namespace gradcoord::cli {

// Receives signals as input, with no handler. Call it before any thread starts: the signals are
// blocked from then on, and threads inherit that. SIGHUP is left out if it is ignored, as under
// nohup.
absl::StatusOr<Descriptor> OpenSignals(std::span<const int> numbers);

// Waits for the next of them. Only the thread that opened them may.
signalfd_siginfo ReadSignal(const Descriptor& signals);

// Lets a blocked signal do to this process what it does by default.
void RaiseWithDefaultAction(int number);

// "SIGTERM".
std::string SignalName(int number);

}  // namespace gradcoord::cli
