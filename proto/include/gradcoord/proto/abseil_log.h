#pragma once

namespace gradcoord::proto {

// Stops gRPC 1.65 and later, which log through Abseil, from printing failures that gradcoord
// reports in its own words. The setting belongs to the application, so the libraries never call
// this.
void QuietAbseilLog();

}  // namespace gradcoord::proto
