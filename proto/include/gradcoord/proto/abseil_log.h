#pragma once

namespace gradcoord::proto {

// QuietGrpcLog for gRPC 1.65 and later, which log through Abseil. The setting belongs to the
// application, so the libraries never call this.
void QuietAbseilLog();

}  // namespace gradcoord::proto
