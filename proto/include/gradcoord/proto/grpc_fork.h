#pragma once

#include <optional>
#include <string>

namespace gradcoord::proto {

// Why this process cannot use gRPC, or nothing: it was forked while its parent did. Call it before
// each new client or server.
std::optional<std::string> CheckGrpcAfterFork();

// Made before its holder's gRPC objects and destroyed after them, on any thread. gRPC's threads
// outlive its last user by some milliseconds, so a fork in that time first waits for them to end.
//
// The first also stops gRPC from printing failures that gradcoord reports in its own words, unless
// GRPC_VERBOSITY asks for them.
class GrpcUse {
 public:
  GrpcUse();
  GrpcUse(const GrpcUse&) = delete;
  GrpcUse& operator=(const GrpcUse&) = delete;
  ~GrpcUse();
};

}  // namespace gradcoord::proto
