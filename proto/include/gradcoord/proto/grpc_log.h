#pragma once

namespace gradcoord::proto {

// Stops gRPC from printing failures that gradcoord reports in its own words, unless GRPC_VERBOSITY
// asks for them. Call it before any other use of gRPC.
void QuietGrpcLog();

}  // namespace gradcoord::proto
