#pragma once

#include <optional>
#include <string>

namespace gradcoord::proto {

// Why this process cannot use gRPC, or nothing: it was forked while its parent did. Call it before
// each new client or server.
std::optional<std::string> CheckGrpcAfterFork();

}  // namespace gradcoord::proto
