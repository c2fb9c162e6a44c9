#pragma once

#include <optional>
#include <string>

namespace gradcoord::proto {

// Why this process cannot use gRPC, or nothing: it was forked while its parent did. Call it before
// each new client or server.
std::optional<std::string> CheckGrpcAfterFork();

// Held by whatever uses gRPC, and destroyed after its gRPC objects, on any thread. gRPC's threads
// outlive its last user by some milliseconds, so a fork in that time first waits for them to end.
class GrpcUse {
 public:
  GrpcUse();
  GrpcUse(const GrpcUse&) = delete;
  GrpcUse& operator=(const GrpcUse&) = delete;
  ~GrpcUse();
};

}  // namespace gradcoord::proto
