#pragma once

namespace gradcoord::proto {

// Debian builds Abseil with its debugging of lock order, which takes one process-wide spin lock for
// each of gRPC's mutexes. The setting belongs to the application, so the libraries never call this.
void SkipLockOrderChecks();

}  // namespace gradcoord::proto
