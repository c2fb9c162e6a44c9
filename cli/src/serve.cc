#include <unistd.h>

#include <array>
#include <cstdio>

#include "coordinator.h"
#include "gradcoord/core/version.h"
#include "messages.h"
#include "options.h"
#include "signals.h"

namespace gradcoord::cli {

int Serve(const CoordinatorOptions& options) {
  const auto signals = OpenSignals(std::array{SIGINT, SIGTERM});
  if (!signals.ok()) return Fail(signals.status());
  absl::Status failure;  // Read only once the server's threads have ended.
  const auto on_fatal = [&](const absl::Status& status) {
    failure = status;
    kill(getpid(), SIGTERM);
  };
  auto coordinator = Coordinator::Start(options, on_fatal);
  if (!coordinator.ok()) return Fail(coordinator.status());

  // Scripts read the ports from these lines, so they are printed at every log level.
  std::printf("gradcoord %s listening on %s\n", Version(),
              (*coordinator)->server->address().c_str());
  if ((*coordinator)->http) std::printf("http on %s\n", (*coordinator)->http->address().c_str());
  std::fflush(stdout);
  const signalfd_siginfo stop = ReadSignal(*signals);
  const bool own = static_cast<pid_t>(stop.ssi_pid) == getpid();  // From on_fatal.
  if (!own) std::printf("stopping on %s\n", SignalName(static_cast<int>(stop.ssi_signo)).c_str());
  std::fflush(stdout);
  coordinator->reset();
  return failure.ok() ? 0 : Fail(failure);
}

}  // namespace gradcoord::cli
