#pragma once

#include "gradcoord/v1/status.pb.h"
#include "membership/workers.h"

// Taking workers out of an elastic job on an operator's word. These functions keep no state.
namespace gradcoord::server {

// Marks the workers in their records and in the job's, or changes nothing and says why. The job is
// elastic, and has an epoch.
v1::DrainReply ApplyDrain(const v1::DrainRequest& request, Workers& workers, StoredRecord& record,
                          const CoordinatorContext& context);

}  // namespace gradcoord::server
