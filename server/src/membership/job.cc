#include "membership/job.h"

#include <algorithm>

#include "gradcoord/core/text.h"
#include "membership/admission.h"
#include "membership/job_status.h"

namespace gradcoord::server {
namespace {

using Member = v1::JobRecord::Member;
using State = Worker::State;

// So that one whose Goodbye is lost does not start the job again.
constexpr size_t kRememberedSpares = 1024;

}  // namespace

void Job::Restore(const v1::JobRecord& record, Time now) {
  record_.Load(record);
  epoch_.Restore(now);
  liveness_.OnTakeover(now);
}

void Job::AbandonIfEmpty(Time now) {
  if (!workers_.all().empty()) return;
  abandoned_ = true;
  Advance(now);
}

std::optional<Error> Job::Join(StreamId stream, const v1::Join& join, Time now) {
  liveness_.OnContact(now);
  if (auto error = CheckClaim(*this, join)) return error;
  Worker& worker = workers_.OnJoin(stream, join, now);
  liveness_.OnAdmitted(now);
  context_.streams.Bind(stream, {this, workers_.IdOf(join)});
  if (worker.state == State::kMember) epoch_.RejoinIfAsked(worker, now);
  SendPulse(worker);
  if (worker.state == State::kMember) epoch_.Resume(worker);
  Advance(now);
  return std::nullopt;
}

void Job::OnMessage(WorkerId id, const v1::WorkerMessage& message, Time now) {
  Worker& worker = workers_[id];
  worker.heard = now;
  if (message.has_replay() || message.has_receipt()) worker.reconnected_at.reset();
  if (message.has_heartbeat()) {
    SendPulse(worker);
  } else if (worker.state == State::kMember && epoch_.recovery()) {
    // The member repeats any call when it is told that the epoch goes on.
    if (!message.has_replay()) return;
    epoch_.OnReplay(id, message.replay(), now);
    Advance(now);
  } else if (message.has_leave()) {
    if (worker.state == State::kLeaving) return;
    leavers_.OnLeave(id, message.leave().unfinished(), now);
    Advance(now);
  } else if (message.has_receipt()) {
    leavers_.OnReceipt(worker, message.receipt().id());
  } else {
    epoch_.OnCall(id, worker, message, now);
  }
}

void Job::OnStreamGone(WorkerId id, Time now) {
  Worker& worker = workers_[id];
  worker.stream.reset();
  liveness_.OnStreamGone(worker, now);
  if (worker.state == State::kMember) epoch_.OnStreamGone(worker);
}

void Job::OnStored(const std::optional<Error>& failure, Time now) {
  if (!record_.OnStored(failure, now)) return;
  leavers_.Release(now);
  Advance(now);
}

void Job::Tick(Time now) {
  waiting_for_.clear();
  liveness_.OnTick(now);
  if (!context_.has_lease) {
    if (liveness_.SearchIsDue(now)) SendWorkersSearching(now);
  } else if (liveness_.Abandoned(now) && !over_) {
    Abandon();
  } else {
    for (const Eviction& eviction : liveness_.FindOverdue(now)) epoch_.Evict(eviction, now);
  }
  epoch_.Tick(now);
  leavers_.Release(now);
  Advance(now);
}

// Takes every step that is due. It is cheap when none is.
void Job::Advance(Time now) {
  epoch_.FinishRecoveryIfDue(now);
  if (workers_.Count(State::kMember) == 0 && !epoch_.recovery()) {
    leavers_.Release(now);
    EndIfDone();
  }
  if (workers_.UpdateQuorum(now) && !epoch_.recovery() && context_.has_lease) {
    epoch_.Form();
    liveness_.OnEpochFormed();
  }
  record_.WriteIfDue(now);
  epoch_.AnnounceIfStored();
}

void Job::EndIfDone() {
  if (over_ || workers_.ranked() > 0) return;
  const auto has_finished = [](auto& member) { return member.state() == Member::STATE_FINISHED; };
  finished_ = size().elastic && std::ranges::any_of(record_.get().members(), has_finished);
  for (auto next = workers_.all().begin(); finished_ && next != workers_.all().end();) {
    const auto& [id, worker] = *next++;
    if (worker.state != State::kWaiting) continue;
    if (spares_.size() < kRememberedSpares) spares_.push_back(worker.incarnation);
    workers_.Remove(id, JobFinished(name()));
  }
  // An elastic job that has lost everybody keeps its record, so that its epochs go on rising.
  const bool refillable = size().elastic && epoch_.get() && !finished_ && !abandoned_;
  if (workers_.Count(State::kWaiting) > 0 || refillable) return;
  over_ = true;
  if (!epoch_.get()) return;
  record_.Remove();
  for (auto& [id, leaver] : workers_.all()) leaver.version_needed = record_.version();
}

void Job::Abandon() {
  while (!workers_.all().empty()) workers_.Remove(workers_.all().begin()->first, std::nullopt);
  context_.streams.Warn("job " + Quote(name()) + " is abandoned: nobody has come for " +
                        FormatDuration(context_.config.abandon_timeout));
  epoch_.CancelRecovery();
  abandoned_ = true;
}

void Job::SendWorkersSearching(Time now) {
  for (auto& [id, worker] : workers_.all()) {
    if (!worker.stream) continue;
    context_.streams.Dismiss(*worker.stream,
                             Error{ErrorKind::kUnavailable, "it has lost its lease"});
    OnStreamGone(id, now);
  }
}

void Job::SendPulse(const Worker& worker) {
  v1::Pulse& pulse = *context_.streams.SendNew(*worker.stream).mutable_pulse();
  pulse.set_heartbeat_interval_us(
      std::min<Time>(context_.config.silence_timeout / 5, std::chrono::seconds(1)).count());
  pulse.set_silence_timeout_us(context_.config.silence_timeout.count());
  if (context_.leadership) *pulse.mutable_leadership() = *context_.leadership;
  pulse.set_newcomers(workers_.Newcomers());
  if (worker.state == State::kWaiting || !epoch_.announced() ||
      (epoch_.recovery() && !worker.join.resume())) {
    // Every heartbeat asks, so a large job looks only once a tick.
    constexpr int kAlwaysSearched = 256;
    if (size().max <= kAlwaysSearched || waiting_for_.empty()) waiting_for_ = WaitingFor(*this);
    pulse.set_waiting_for(waiting_for_);
  }
}

}  // namespace gradcoord::server
