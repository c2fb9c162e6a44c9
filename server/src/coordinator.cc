#include "gradcoord/server/coordinator.h"

#include <chrono>
#include <utility>

#include "context.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/version.h"
#include "gradcoord/proto/convert.h"
#include "history/ended_jobs.h"
#include "membership/admission.h"
#include "membership/job.h"
#include "membership/job_status.h"
#include "membership/record.h"
#include "membership/refusals.h"
#include "takeover/held_streams.h"

namespace gradcoord::server {
namespace {

// Longer than a worker that has lost its coordinator waits between two tries.
constexpr Time kReconnection = std::chrono::milliseconds(500);
constexpr size_t kStatusBytes = limits::kReplyBytes / 4;

}  // namespace

Coordinator::Coordinator(const Config& config, const std::optional<v1::Leadership>& leadership,
                         std::optional<size_t> max_record_bytes)
    : context_(new CoordinatorContext{config, leadership, max_record_bytes}),
      ended_(std::make_unique<EndedJobs>(*context_)) {}

Coordinator::~Coordinator() = default;

std::optional<Error> Coordinator::Check(const v1::JobRecord& record) { return CheckRecord(record); }

void Coordinator::BeginTakeover() { held_ = std::make_unique<HeldStreams>(context_->budget); }

// The limits on jobs and ranks do not apply, because a running job must not be lost to them.
std::optional<Error> Coordinator::Restore(const v1::JobRecord& record, Time now, Time age) {
  if (auto error = CheckRecord(record)) return error;
  if (jobs_.contains(record.job()) || ended_->Has(record.job())) {
    return ArgumentError("its job is known already");
  }
  if (record.has_finished() || record.has_ended_unix_time_us()) {
    ended_->Add(record, now - age, now - age);
  } else {
    Add(record.job(), JobSize(record)).Restore(record, now);
  }
  return std::nullopt;
}

void Coordinator::OnTaken(const std::string& job, const std::optional<Error>& failure, Time now) {
  if (!held_) return;
  for (const auto& [stream, held] : held_->Release(job, /*taken=*/!failure)) {
    if (failure) Dismiss(stream, *failure, now);
    for (const v1::WorkerMessage& message : held.messages) OnMessage(stream, message, now);
  }
}

void Coordinator::EndTakeover(Time now) {
  if (!held_) return;
  for (const auto& [stream, held] : std::exchange(held_, nullptr)->ReleaseAll()) {
    for (const v1::WorkerMessage& message : held.messages) OnMessage(stream, message, now);
  }
}

void Coordinator::OnDamaged(const std::string& job, const std::string& why) {
  const auto found = jobs_.find(job);
  if (found == jobs_.end() || found->second->epoch().number() == 0) context_->damaged[job] = why;
}

void Coordinator::ExpectWorkers(Time now) { context_->expects_workers_until = now + kReconnection; }

void Coordinator::OnStored(const std::string& job, const std::optional<Error>& failure, Time now) {
  const auto found = jobs_.find(job);
  if (found == jobs_.end()) return ended_->OnStored(job, failure, now);
  found->second->OnStored(failure, now);
  RemoveIfEnded(*found->second, now);
}

void Coordinator::SetLease(bool held, Time now, const std::string& why) {
  context_->lease_trouble = why;
  if (std::exchange(context_->has_lease, held) || !held) return;
  for (auto& [name, job] : jobs_) job->OnLeaseRegained(now);
}

void Coordinator::OnOpen(StreamId stream, Time now) {
  context_->streams.Open(stream, now);
  if (context_->streams.unbound().size() > context_->config.max_ranks) {
    Dismiss(stream, {ErrorKind::kUnavailable, "too many streams are waiting to join"}, now);
  }
}

void Coordinator::OnMessage(StreamId stream, const v1::WorkerMessage& message, Time now) {
  const Streams::Binding* bound = context_->streams.Find(stream);
  if (bound == nullptr) return;
  if (held_ && bound->job == nullptr && held_->Holds(stream, message)) {
    // The store is never asked for a name that is malformed.
    std::optional<Error> error =
        message.has_join() ? CheckJoin(message.join(), *bound) : std::nullopt;
    if (!error) error = held_->Add(stream, message, output().wanted);
    if (error) Dismiss(stream, *error, now);
  } else if (message.has_join()) {
    if (auto error = Join(stream, message.join(), now)) {
      if (error->kind == ErrorKind::kJoin) context_->streams.Warn(message.join().job(), 0, *error);
      Dismiss(stream, *error, now);
    }
  } else if (message.body_case() == v1::WorkerMessage::BODY_NOT_SET) {
    Dismiss(stream, ArgumentError("a message is empty, or newer than this coordinator"), now);
  } else if (Job* job = bound->job) {
    job->OnMessage(bound->worker, message, now);
    RemoveIfEnded(*job, now);
  } else {
    Dismiss(stream, ArgumentError("a stream must begin with Join"), now);
  }
}

void Coordinator::OnClose(StreamId stream, Time now) {
  const Streams::Binding* bound = context_->streams.Find(stream);
  if (bound != nullptr && bound->job != nullptr) bound->job->OnStreamGone(bound->worker, now);
  if (held_) held_->Drop(stream);
  context_->streams.Forget(stream);
}

void Coordinator::OnTick(Time now) {
  const std::map<StreamId, Time>& unbound = context_->streams.unbound();
  for (auto next = unbound.begin(); next != unbound.end();) {
    const auto [stream, opened] = *next++;
    if (now - opened < context_->config.silence_timeout) continue;
    Dismiss(stream, {ErrorKind::kUnavailable, "the stream sent no Join in time"}, now);
  }
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    Job& job = *(next++)->second;
    job.Tick(now);
    RemoveIfEnded(job, now);
  }
  ended_->Tick(now, [this](const std::string& name) { return jobs_.contains(name); });
}

void Coordinator::Dismiss(StreamId stream, const Error& error, Time now) {
  if (context_->streams.Find(stream) == nullptr) return;
  OnClose(stream, now);
  context_->streams.Dismiss(stream, error);
}

Output& Coordinator::output() { return context_->streams.output(); }

v1::StatusReply Coordinator::Status(const v1::StatusRequest& request, Time now,
                                    const JobFilter& may_see) const {
  v1::StatusReply reply;
  reply.set_version(Version());
  if (context_->leadership) *reply.mutable_leadership() = *context_->leadership;
  size_t room = kStatusBytes;
  const bool by_name = !request.job().empty();
  const auto wanted = [&](const std::string& name) {
    return (!by_name || request.job() == name) && (!may_see || may_see(name));
  };
  for (const auto& [name, job] : jobs_) {
    if (wanted(name)) ReportJob(*job, by_name && request.stacks(), now, room, *reply.add_jobs());
  }
  ended_->Report([&](const std::string& name) { return wanted(name) && !jobs_.contains(name); },
                 now, room, by_name ? *reply.mutable_jobs() : *reply.mutable_ended());
  return reply;
}

void Coordinator::WantStacks(const std::string& job, Time now) {
  if (const auto found = jobs_.find(job); found != jobs_.end()) found->second->WantStacks(now);
}

bool Coordinator::AwaitsStacks(const std::string& job, Time now) const {
  const auto found = jobs_.find(job);
  const Epoch* epoch = found == jobs_.end() ? nullptr : found->second->epoch().get();
  for (int rank = 0; epoch != nullptr && rank < epoch->roster().size(); ++rank) {
    if (epoch->roster().reports.AwaitsStack(rank, now)) return true;
  }
  return false;
}

v1::DrainReply Coordinator::Drain(const v1::DrainRequest& request, Time now) {
  const auto found = jobs_.find(request.job());
  if (found != jobs_.end()) return found->second->Drain(request, now);
  v1::DrainReply reply;
  const std::string job = "job " + Quote(request.job());
  proto::Encode(held_ ? Error{ErrorKind::kUnavailable, job + " is not taken over yet. Try again"}
                      : ArgumentError("no " + job + " is running"),
                *reply.mutable_error());
  return reply;
}

bool Coordinator::IsStored(const std::string& job) const {
  const auto found = jobs_.find(job);
  return found != jobs_.end() && found->second->record().stored();
}

size_t Coordinator::bytes_held() const { return context_->budget.used(); }

std::optional<Error> Coordinator::Join(StreamId stream, const v1::Join& join, Time now) {
  if (auto error = CheckJoin(join, *context_->streams.Find(stream))) return error;
  if (HasMetALaterLeader(join)) return Error{ErrorKind::kUnavailable, "it has been deposed"};
  const JobSize size(join);
  std::optional<Error> missed = size.elastic ? ended_->MissedTheEnd(join) : std::nullopt;
  if (missed && !join.resume()) return missed;

  const auto found = jobs_.find(join.job());
  Job* job = found == jobs_.end() ? nullptr : found->second.get();
  if (job != nullptr && job->size() != size && !join.resume()) job->AbandonIfEmpty(now);
  if (job != nullptr && RemoveIfEnded(*job, now)) return Join(stream, join, now);
  if (job == nullptr || job->epoch().number() == 0) {
    // A member of an elastic job that is unknown here is let in, for the state that it may hold.
    if (join.resume() && (!size.elastic || missed)) return NotAMember(join, *context_);
    if (auto error = ended_->OnJoin(join, now)) return error;
  }
  if (job != nullptr) return job->Join(stream, join, now);

  if (auto error = CheckLimits(join, context_->config, jobs_.size(), ranks_)) {
    return join.resume() ? NotAMember(join, *context_) : error;
  }
  job = &Add(join.job(), size);
  if (const auto finished_at = ended_->FinishedAt(join.job())) {
    job->FollowFinishedRun(*finished_at);
  }
  std::optional<Error> refusal = job->Join(stream, join, now);
  job->AbandonIfEmpty(now);
  RemoveIfEnded(*job, now);
  return refusal;
}

bool Coordinator::HasMetALaterLeader(const v1::Join& join) const {
  const std::optional<v1::Leadership>& own = context_->leadership;
  return own && join.leadership().store() == own->store() && join.leadership().term() > own->term();
}

Job& Coordinator::Add(const std::string& name, const JobSize& size) {
  ranks_ += size.max;
  context_->streams.Report({Event::Kind::kJobStarted, name});
  return *(jobs_[name] = std::make_unique<Job>(name, size, *context_));
}

bool Coordinator::RemoveIfEnded(Job& job, Time now) {
  if (!job.ended()) return false;
  const v1::JobHistory& history = job.history().get();
  const std::string cause = history.cause().error().message();
  context_->streams.Info("job " + Quote(job.name()) + " ended" +
                         (cause.empty() ? "" : ". Its first cause: " + cause));
  context_->streams.Report({Event::Kind::kJobEnded, job.name()});
  if (job.finished() || job.record().get().has_ended_unix_time_us()) {
    v1::JobRecord record = job.record().get();
    *record.mutable_history() = history;
    ended_->Add(std::move(record), job.done_since().value_or(now), now);
  } else if (job.epoch().number() > 0) {
    ended_->Forget(job.name());
  }
  ranks_ -= job.size().max;
  jobs_.erase(jobs_.find(job.name()));
  return true;
}

}  // namespace gradcoord::server
