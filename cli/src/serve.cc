#include "serve.h"

#include <array>
#include <cstdio>

#include "coordinator.h"
#include "gradcoord/core/version.h"
#include "log_queue.h"
#include "messages.h"
#include "signals.h"

namespace gradcoord::cli {

int Serve(const ServeOptions& options) {
  const auto signals = SignalReader::Open(std::array{SIGINT, SIGTERM});
  if (!signals.ok()) return Fail(signals.status());
  auto server = StartCoordinator(options.coordinator, LogStyle::kService);
  if (server == nullptr) return kExitFailure;

  // Scripts read the port from this line, so it is printed at every log level.
  std::printf("gradcoord %s listening on %s\n", Version(), server->address().c_str());
  std::fflush(stdout);
  const int number = static_cast<int>(signals->Read().ssi_signo);
  std::printf("stopping on %s\n", SignalName(number).c_str());
  std::fflush(stdout);
  server.reset();
  DrainLogQueue();
  return 0;
}

}  // namespace gradcoord::cli
