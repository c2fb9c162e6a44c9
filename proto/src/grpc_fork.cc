#include "gradcoord/proto/grpc_fork.h"

#include <grpc/grpc.h>
#include <unistd.h>

#include <atomic>

namespace gradcoord::proto {

std::optional<std::string> CheckGrpcAfterFork() {
  static std::atomic<pid_t> user = 0;
  if (user != 0 && user != getpid() && grpc_is_initialized() != 0) {
    return "this process was forked from one that was using gradcoord, and gRPC does not survive "
           "a fork. Start it with `spawn` or `forkserver`, or fork before connecting";
  }
  user = getpid();
  return std::nullopt;
}

}  // namespace gradcoord::proto
