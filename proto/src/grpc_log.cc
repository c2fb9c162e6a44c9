#include "gradcoord/proto/grpc_log.h"

#include <grpc/support/log.h>
#include <grpcpp/version_info.h>

#include <cstdlib>
#include <mutex>

namespace gradcoord::proto {

void QuietGrpcLog() {
  // Later releases log through Abseil, whose settings belong to the application.
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR < 65
  static std::once_flag once;
  std::call_once(once, [] {
    if (std::getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function([](gpr_log_func_args*) {});
  });
#endif
}

}  // namespace gradcoord::proto
