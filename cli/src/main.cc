#include <fcntl.h>
#include <unistd.h>

#include <variant>

#include "arguments.h"
#include "gradcoord/proto/abseil_log.h"
#include "gradcoord/proto/grpc_locks.h"
#include "run/run.h"
#include "serve.h"
#include "status/status.h"

namespace gradcoord::cli {
namespace {

// Otherwise a socket could take a closed stream's number, and receive what is printed.
void OpenClosedStandardStreams() {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) return;
  }
}

int Main(int argc, char** argv) {
  OpenClosedStandardStreams();
  proto::QuietAbseilLog();
  proto::SkipLockOrderChecks();
  const Invocation invocation = ParseArguments(argc, argv);
  if (const auto* options = std::get_if<ServeOptions>(&invocation)) return Serve(*options);
  if (const auto* options = std::get_if<RunOptions>(&invocation)) return Run(*options);
  if (const auto* options = std::get_if<StatusOptions>(&invocation)) return ShowStatus(*options);
  return std::get<Exit>(invocation).code;
}

}  // namespace
}  // namespace gradcoord::cli

int main(int argc, char** argv) { return gradcoord::cli::Main(argc, argv); }
