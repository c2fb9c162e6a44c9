#include <fcntl.h>
#include <unistd.h>

#include "arguments.h"
#include "gradcoord/proto/abseil_log.h"
#include "gradcoord/proto/grpc_locks.h"

int main(int argc, char** argv) {
  // Otherwise a socket could take a closed stream's number, and receive what is printed.
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) break;
  }
  gradcoord::proto::QuietAbseilLog();
  gradcoord::proto::SkipLockOrderChecks();
  return gradcoord::cli::RunCommandLine(argc, argv);
}
