#include "serve.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>

#include "coordinator.h"
#include "gradcoord/core/version.h"
#include "messages.h"
#include "signals.h"

namespace gradcoord::cli {

int Serve(const CoordinatorOptions& options) {
  const auto signals = SignalReader::Open(std::array{SIGINT, SIGTERM});
  if (!signals.ok()) return Fail(signals.status());
  absl::Status failure;
  std::atomic<bool> failed = false;
  const auto on_fatal = [&](const absl::Status& status) {
    failure = status;
    failed = true;
    kill(getpid(), SIGTERM);
  };
  auto coordinator = Coordinator::Start(options, on_fatal);
  if (!coordinator.ok()) return Fail(coordinator.status());

  // Scripts read the ports from these lines, so they are printed at every log level.
  std::printf("gradcoord %s listening on %s\n", Version(),
              (*coordinator)->server().address().c_str());
  if (const std::string http = (*coordinator)->http_address(); !http.empty()) {
    std::printf("http on %s\n", http.c_str());
  }
  std::fflush(stdout);
  const int number = static_cast<int>(signals->Read().ssi_signo);
  if (!failed) std::printf("stopping on %s\n", SignalName(number).c_str());
  std::fflush(stdout);
  coordinator->reset();
  return failed ? Fail(failure) : 0;
}

}  // namespace gradcoord::cli
