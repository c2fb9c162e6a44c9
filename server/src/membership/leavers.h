#pragma once

#include <cstdint>
#include <utility>

#include "membership/current_epoch.h"
#include "membership/liveness.h"
#include "membership/workers.h"

namespace gradcoord::server {

// Lets a job's workers go when they ask to. Its Job owns it. Not thread-safe.
//
// After a takeover, a result that only the leaver had would be lost. So with a store a member
// lingers until its peers have echoed a receipt that was sent after those results, and then until
// its departure is stored. The first wait ends with a silent peer's eviction.
class Leavers {
 public:
  Leavers(Workers& workers, CurrentEpoch& epoch, const StoredRecord& record,
          const Liveness& liveness, CoordinatorContext& context)
      : workers_(workers), epoch_(epoch), record_(record), liveness_(liveness), context_(context) {}

  void OnLeave(WorkerId id, const v1::Leave& leave,
               Time now);  // Of one that is not leaving already.
  void OnReceipt(Worker& worker, uint64_t id);

  // Says goodbye to those that need not wait any longer.
  void Release(Time now);

 private:
  void AskReceipt(Worker& worker);

  Workers& workers_;
  CurrentEpoch& epoch_;
  const StoredRecord& record_;
  const Liveness& liveness_;
  CoordinatorContext& context_;

  uint64_t receipt_ = 0;                          // The newest,
  std::pair<uint64_t, uint64_t> receipt_rounds_;  // and the epoch and its rounds when it was new.
};

}  // namespace gradcoord::server
