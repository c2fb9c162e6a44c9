#include "gradcoord/proto/grpc_locks.h"

#include "absl/synchronization/mutex.h"

namespace gradcoord::proto {

void SkipLockOrderChecks() { absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore); }

}  // namespace gradcoord::proto
