#include "signals.h"

#include <pthread.h>

#include <cstring>

#include "gradcoord/core/files.h"

namespace gradcoord::cli {

absl::StatusOr<Descriptor> OpenSignals(std::span<const int> numbers) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : numbers) {
    struct sigaction before = {};
    sigaction(number, nullptr, &before);
    if (number == SIGHUP && before.sa_handler == SIG_IGN) continue;
    sigaddset(&set, number);
    pthread_sigmask(SIG_BLOCK, &set, nullptr);
    // A script's background jobs start with SIGINT ignored, and workers would inherit that.
    std::signal(number, SIG_DFL);
  }
  Descriptor fd(signalfd(-1, &set, SFD_CLOEXEC));
  if (fd.get() < 0)
    return absl::InternalError("cannot watch for signals: " + LastError().message());
  return fd;
}

signalfd_siginfo ReadSignal(const Descriptor& signals) {
  signalfd_siginfo info = {};
  TEMP_FAILURE_RETRY(read(signals.get(), &info, sizeof(info)));
  return info;
}

void RaiseWithDefaultAction(int number) {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, number);
  raise(number);
  pthread_sigmask(SIG_UNBLOCK, &set, nullptr);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
}

std::string SignalName(int number) {
  const char* const name = sigabbrev_np(number);
  return name != nullptr ? std::string("SIG") + name : "signal " + std::to_string(number);
}

}  // namespace gradcoord::cli
