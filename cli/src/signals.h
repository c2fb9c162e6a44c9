#pragma once

#include <sys/signalfd.h>

#include <csignal>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/core/descriptor.h"

namespace gradcoord::cli {

// Receives signals as input, with no handler. Open it before any thread starts: the signals are
// blocked from then on, and threads inherit that. The thread that opened it owns it, and is the
// only one to read.
class SignalReader {
 public:
  // SIGHUP is left out if it is ignored, as under nohup.
  static absl::StatusOr<SignalReader> Open(std::span<const int> numbers);

  int fd() const { return fd_.get(); }

  // Waits for the next signal.
  signalfd_siginfo Read() const;

 private:
  explicit SignalReader(Descriptor fd) : fd_(std::move(fd)) {}

  Descriptor fd_;
};

// Lets a blocked signal do to this process what it does by default.
void RaiseWithDefaultAction(int number);

// "SIGTERM".
std::string SignalName(int number);

}  // namespace gradcoord::cli
