#include "membership/job.h"

#include <algorithm>
#include <utility>

#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "membership/admission.h"
#include "membership/drains.h"
#include "membership/job_status.h"
#include "membership/refusals.h"

namespace gradcoord::server {
namespace {

using Member = v1::JobRecord::Member;
using State = Worker::State;

// So that one whose Goodbye is lost does not start the job again.
constexpr int kRememberedSpares = 1024;

// Often enough to tell a rank that hangs from one that moves, before the stall timers.
// A heartbeat costs as much as a contribution, so the ranks of a very large job send fewer.
Time HeartbeatInterval(const Config& config, int ranks) {
  constexpr int kEachSecond = 4096;
  const Time longest =
      Time(std::chrono::seconds(1)) * std::clamp(ranks, kEachSecond, 2 * kEachSecond) / kEachSecond;
  const Time for_stalls = std::clamp<Time>(std::min(config.stall_warning, config.stall_timeout) / 5,
                                           std::chrono::milliseconds(100), longest);
  return std::min(config.silence_timeout / 5, for_stalls);
}

}  // namespace

void Job::Restore(const v1::JobRecord& record, Time now) {
  record_.Load(record);
  history_.Load(record.history());
  epoch_.Restore(now);
  liveness_.OnTakeover(now);
  // When that run finished is not known, and may be long ago.
  if (record.fresh_start() == v1::JobRecord::FRESH_START_LATECOMERS) {
    past_.FollowFinishedRun(Time::min());
  }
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
  if (size().elastic && !epoch_.get()) {
    OnJoinWithNoRecord(worker, now);
  } else {
    if (worker.state == State::kMember) epoch_.RejoinIfAsked(worker, now);
    SendPulse(worker, now);
    if (worker.state == State::kMember) epoch_.Resume(worker);
  }
  Advance(now);
  return std::nullopt;
}

void Job::OnMessage(WorkerId id, const v1::WorkerMessage& message, Time now) {
  Worker& worker = workers_[id];
  worker.heard = now;
  if (message.has_replay() || message.has_receipt()) worker.reconnected_at.reset();
  if (message.has_heartbeat()) {
    epoch_.OnHeartbeat(worker, message.heartbeat(), now);
    SendPulse(worker, now);
  } else if (worker.state == State::kMember && epoch_.recovery()) {
    epoch_.OnRecovering(id, message, now);
    Advance(now);
  } else if (message.has_leave()) {
    if (worker.state == State::kLeaving) return;
    if (worker.state == State::kStray) past_.OnStrayLeft(worker.join, message.leave());
    if (worker.state == State::kMember && !message.leave().unfinished() && !done_since_) {
      done_since_ = now;
    }
    leavers_.OnLeave(id, message.leave(), now);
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

void Job::WantStacks(Time now) {
  for (const auto& [id, worker] : workers_.all()) {
    if (!worker.stream || !epoch_.Has(worker, epoch_.number())) continue;
    epoch_.WantStack(worker, now);
    SendPulse(worker, now);
  }
}

v1::DrainReply Job::Drain(const v1::DrainRequest& request, Time now) {
  if (request.id() != 0 && request.id() == last_drain_.first) return last_drain_.second;
  const std::string job = "job " + Quote(name());
  std::optional<Error> error;
  if (request.target_case() == v1::DrainRequest::TARGET_NOT_SET) {
    error = ArgumentError("say which rank or host to drain");
  } else if (!size().elastic) {
    error = ArgumentError(
        job +
        " has a fixed size, so it cannot go on without a rank. Only an elastic job can be drained");
  } else if (over_) {
    error = ArgumentError(job + " is ending");
  } else if (!epoch_.get() || !epoch_.announced() || epoch_.recovery() || !record_.writable()) {
    error = {ErrorKind::kUnavailable,
             job + " cannot be changed while it waits for " + WaitingFor(*this, now)};
  }
  v1::DrainReply reply;
  if (error) proto::Encode(*error, *reply.mutable_error());
  if (!error) reply = ApplyDrain(request, workers_, record_, context_);
  if (reply.has_error()) return reply;
  const std::vector<int> ranks(reply.ranks().begin(), reply.ranks().end());
  context_.streams.Info(job + (request.undo() ? " takes back " : " drains ") +
                        (ranks.empty() ? "workers" : FormatRanks(ranks)) + " on " +
                        Quote(reply.host()));
  for (const auto& [id, worker] : workers_.all()) {
    if (worker.stream && worker.process.host == reply.host()) SendPulse(worker, now);
  }
  last_drain_ = {request.id(), reply};
  Advance(now);
  return reply;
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
    EndIfDone(now);
  }
  if (workers_.UpdateQuorum(now) && !epoch_.recovery() && context_.has_lease) {
    context_.damaged.erase(name());
    done_since_.reset();
    epoch_.Form();
    liveness_.OnEpochFormed();
  }
  record_.WriteIfDue(now);
  epoch_.AnnounceIfStored();
}

// With no member left.
void Job::EndIfDone(Time now) {
  if (over_ || workers_.Count(State::kStray) > 0) return;
  if (!epoch_.get() && past_.Missing(now) > 0 && !abandoned_) return;
  const std::optional<Past::End> end = FindEnd();
  if (end) {
    Finish(*end);
  } else {
    // An elastic job that has lost everybody keeps its record, so that its epochs go on rising.
    const bool refillable = size().elastic && epoch_.get() && !abandoned_;
    if (workers_.ranked() > 0 || workers_.Count(State::kWaiting) > 0 || refillable) return;
  }
  if (context_.config.keep_ended > 0 && (end || epoch_.get())) {
    history_.End(end || std::ranges::count(record_.get().members(), Member::STATE_FINISHED,
                                           &Member::state) == record_.get().members_size());
    record_.End(now);
  } else if (!end && epoch_.get()) {
    record_.Remove();
  }
  over_ = true;
  for (auto& [id, leaver] : workers_.all()) leaver.version_needed = record_.version();
}

// An elastic job has finished if a member has, and no other has asked to go on or may do so.
std::optional<Past::End> Job::FindEnd() const {
  if (!epoch_.get()) {
    const std::optional<Past::End>& end = past_.end();
    const auto goes_on = [&](const auto& entry) { return entry.second.join.epoch() >= end->epoch; };
    return end && (end->for_all || std::ranges::none_of(workers_.all(), goes_on)) ? end
                                                                                  : std::nullopt;
  }
  const v1::JobRecord& record = record_.get();
  if (!size().elastic || (workers_.ranked() > 0 && !record.last_epoch()) ||
      std::ranges::count(record.members(), Member::STATE_FINISHED, &Member::state) == 0) {
    return std::nullopt;
  }
  return Past::End{record.run(), record.epoch(), record.last_epoch()};
}

void Job::Finish(const Past::End& end) {
  v1::JobRecord::Finished finished;
  if (context_.leadership) finished.set_term(context_.leadership->term());
  for (auto next = workers_.all().begin(); next != workers_.all().end();) {
    const auto& [id, worker] = *next++;
    if (worker.state != State::kWaiting) continue;
    if (done_since_ && worker.join.epoch() == 0 && !IsLatecomer(worker.born, *done_since_)) {
      workers_.Remove(id, StillEnding(name()));  // It is of the next run, and tries again.
      continue;
    }
    if (finished.spares_size() < kRememberedSpares) finished.add_spares(worker.incarnation);
    workers_.Remove(id, JobFinished(worker.join, end.epoch));
  }
  v1::JobRecord& record = record_.Change();
  record.set_min_workers(size().min);
  record.set_max_workers(size().max);
  record.set_run(end.run);
  record.set_epoch(end.epoch);
  record.clear_holders();
  record.clear_progress();
  record.clear_committed_rounds();
  *record.mutable_finished() = std::move(finished);
}

// A stray keeps its stream, so that the job waits for it just as long as it lives.
void Job::OnJoinWithNoRecord(Worker& worker, Time now) {
  past_.OnJoin(worker.join, now);
  workers_.SetState(worker, worker.join.resume() ? State::kStray : State::kWaiting);
  SendPulse(worker, now);
  if (!worker.join.resume()) return;
  v1::Alarm& alarm = *context_.streams.SendNew(*worker.stream).mutable_alarm();
  alarm.set_scope(v1::Alarm::SCOPE_EPOCH);
  alarm.mutable_round()->set_epoch(worker.join.epoch());
  proto::Encode(NotAMember(worker.join, context_), *alarm.mutable_error());
}

void Job::Abandon() {
  if (workers_.Count(State::kMember) > 0) {
    const Roster& roster = epoch_.get()->roster();
    const Error error = roster.EpochOver(roster.Ranks(Peer::State::kPresent),
                                         "did not reconnect after a change of coordinator.");
    history_.OnError(error, roster);
    history_.OnEpochFailed(error);
  }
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

void Job::SendPulse(const Worker& worker, Time now) {
  v1::Pulse& pulse = *context_.streams.SendNew(*worker.stream).mutable_pulse();
  const int ranks = size().elastic ? workers_.ranked() : size().max;
  pulse.set_heartbeat_interval_us(HeartbeatInterval(context_.config, ranks).count());
  pulse.set_wants_stack(epoch_.WantsStack(worker));
  pulse.set_drained(worker.drained);
  pulse.set_silence_timeout_us(context_.config.silence_timeout.count());
  if (context_.leadership) *pulse.mutable_leadership() = *context_.leadership;
  pulse.set_newcomers(workers_.Newcomers());
  if (size().elastic && epoch_.get()) {
    pulse.mutable_latest()->set_number(epoch_.number());
    pulse.mutable_latest()->set_members(workers_.ranked());
  }
  if (worker.state == State::kWaiting && worker.drained) {
    pulse.set_waiting_for("nothing from this worker, which has been drained and can be stopped");
  } else if (worker.state == State::kWaiting || !epoch_.announced() ||
             (epoch_.recovery() && !worker.join.resume())) {
    // Every heartbeat asks, so a large job looks only once a tick.
    constexpr int kAlwaysSearched = 256;
    if (size().max <= kAlwaysSearched || waiting_for_.empty())
      waiting_for_ = WaitingFor(*this, now);
    pulse.set_waiting_for(waiting_for_);
  }
}

}  // namespace gradcoord::server
