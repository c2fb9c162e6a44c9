#include "gradcoord/worker/pending_step.h"

#include "context.h"
#include "gradcoord/client/status.h"
#include "queue/queued_round.h"

namespace gradcoord {

bool PendingStep::ready() const { return round_->is_done(); }

absl::StatusOr<StepResult> PendingStep::Wait() const {
  if (!round_->is_done()) context_->AwaitQueued(round_);
  if (!round_->is_done()) {
    return ToStatus({ErrorKind::kUnavailable,
                     "a queued step cannot be waited for in a forked child, or in a callback"});
  }
  round_->MarkTaken();
  return round_->outcome();
}

void PendingStep::Cancel(const std::string& reason) const { round_->Cancel(reason); }

}  // namespace gradcoord
