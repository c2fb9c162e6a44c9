#include "gradcoord/proto/abseil_log.h"

#include <grpcpp/version_info.h>

#include <cstdlib>

#if GRPC_CPP_VERSION_MAJOR > 1 || GRPC_CPP_VERSION_MINOR >= 65
#include "absl/log/globals.h"

void gradcoord::proto::QuietAbseilLog() {
  if (std::getenv("GRPC_VERBOSITY") == nullptr) {
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  }
}
#else
void gradcoord::proto::QuietAbseilLog() {}
#endif
