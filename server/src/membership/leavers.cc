#include "membership/leavers.h"

#include <algorithm>
#include <utility>

namespace gradcoord::server {
namespace {

using Member = v1::JobRecord::Member;
using State = Worker::State;

// How long a leaver waits for a store that fails though the lease holds. The next leader would take
// it for dead.
constexpr Time kStoreLinger = std::chrono::seconds(10);

Member::State FateOf(const Worker& leaver) {
  return leaver.finished ? Member::STATE_FINISHED : Member::STATE_LEFT;
}

}  // namespace

void Leavers::OnLeave(WorkerId id, const v1::Leave& leave, Time now) {
  Worker& worker = workers_[id];
  const bool member = worker.state == State::kMember;
  worker.finished = member && (leave.finishes_job() || !leave.unfinished()) && epoch_.announced();
  if (worker.finished && leave.finishes_job() && workers_.size().elastic) workers_.MarkLastEpoch();
  worker.leaving_since = now;
  if (member) epoch_.Leave(worker, leave, now);
  if (!member || !context_.leadership) {
    workers_.Unrank(worker, FateOf(worker));
    return workers_.Remove(id, std::nullopt);
  }
  // One receipt serves all who leave between two rounds.
  const std::pair rounds(epoch_.number(), epoch_.get()->roster().rounds_ended);
  if (std::exchange(receipt_rounds_, rounds) != rounds) {
    ++receipt_;
    for (auto& [other_id, other] : workers_.all()) AskReceipt(other);
  }
  worker.receipt_needed = receipt_;
}

void Leavers::OnReceipt(Worker& worker, uint64_t id) {
  if (worker.receipt_asked != id) return;
  worker.receipt = std::max(worker.receipt, id);
  worker.caught_up = true;
  AskReceipt(worker);
}

void Leavers::Release(Time now) {
  if (workers_.Count(State::kLeaving) == 0) return;
  uint64_t confirmed = receipt_;
  for (auto& [id, worker] : workers_.all()) {
    if (worker.state != State::kMember) continue;
    AskReceipt(worker);
    confirmed = std::min(confirmed, worker.receipt);
  }
  for (auto next = workers_.all().begin(); next != workers_.all().end();) {
    auto& [id, worker] = *next++;
    if (worker.state != State::kLeaving) continue;
    const Time lingered = now - worker.leaving_since;
    if (worker.version_needed == 0) {
      // It may have the only copy of a result. A peer that does not confirm is evicted in time.
      if (confirmed < worker.receipt_needed) continue;
      workers_.Unrank(worker, FateOf(worker));
      worker.version_needed = record_.version();
    }
    const bool in_vain = context_.has_lease && !liveness_.lenient(now) && lingered >= kStoreLinger;
    if (record_.Stored(worker.version_needed) || in_vain) workers_.Remove(id, std::nullopt);
  }
}

// On a new stream, receipt 0 comes first. Its echo follows the call that the worker repeats there,
// so the next receipt follows that call's result.
void Leavers::AskReceipt(Worker& worker) {
  if (worker.state != State::kMember || !worker.stream || !epoch_.announced()) return;
  const uint64_t id = worker.caught_up ? receipt_ : 0;
  if (worker.receipt >= receipt_ || worker.receipt_asked == id) return;
  worker.receipt_asked = id;
  context_.streams.SendNew(*worker.stream).mutable_receipt()->set_id(id);
}

}  // namespace gradcoord::server
