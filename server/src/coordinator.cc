#include "gradcoord/server/coordinator.h"

#include <algorithm>
#include <utility>

#include "context.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/version.h"
#include "membership/admission.h"
#include "membership/job.h"
#include "membership/job_status.h"
#include "membership/record.h"

namespace gradcoord::server {
namespace {

constexpr size_t kFinishedRuns = 1024;
constexpr size_t kStatusBytes = limits::kReplyBytes / 4;

}  // namespace

Coordinator::Coordinator(const Config& config, const std::optional<v1::Leadership>& leadership,
                         std::optional<size_t> max_record_bytes)
    : context_(new CoordinatorContext{config, leadership, max_record_bytes}) {}

Coordinator::~Coordinator() = default;

// The limits on jobs and ranks do not apply, because a running job must not be lost to them.
std::optional<Error> Coordinator::Restore(const v1::JobRecord& record, Time now) {
  if (auto error = CheckRecord(record)) return error;
  if (jobs_.contains(record.job())) return ArgumentError("its job is known already");
  Add(record.job(), JobSize(record)).Restore(record, now);
  return std::nullopt;
}

void Coordinator::OnStored(const std::string& job, const std::optional<Error>& failure, Time now) {
  const auto found = jobs_.find(job);
  if (found == jobs_.end()) return;
  found->second->OnStored(failure, now);
  RemoveIfEnded(*found->second);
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
  if (message.has_join()) {
    if (auto error = Join(stream, message.join(), now)) {
      if (error->kind == ErrorKind::kJoin) context_->streams.Warn(message.join().job(), 0, *error);
      Dismiss(stream, *error, now);
    }
  } else if (message.body_case() == v1::WorkerMessage::BODY_NOT_SET) {
    Dismiss(stream, ArgumentError("a message is empty, or newer than this coordinator"), now);
  } else if (Job* job = bound->job) {
    job->OnMessage(bound->worker, message, now);
    RemoveIfEnded(*job);
  } else {
    Dismiss(stream, ArgumentError("a stream must begin with Join"), now);
  }
}

void Coordinator::OnClose(StreamId stream, Time now) {
  const Streams::Binding* bound = context_->streams.Find(stream);
  if (bound != nullptr && bound->job != nullptr) bound->job->OnStreamGone(bound->worker, now);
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
    RemoveIfEnded(job);
  }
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
  for (const auto& [name, job] : jobs_) {
    const bool asked = request.job().empty() || request.job() == name;
    if (asked && (!may_see || may_see(name))) ReportJob(*job, now, room, *reply.add_jobs());
  }
  return reply;
}

size_t Coordinator::bytes_held() const { return context_->budget.used(); }

std::optional<Error> Coordinator::Join(StreamId stream, const v1::Join& join, Time now) {
  if (auto error = CheckJoin(join, *context_->streams.Find(stream))) return error;
  if (TermsAhead(join) > 0) return Error{ErrorKind::kUnavailable, "it has been deposed"};
  const JobSize size(join);
  if (size.elastic && !join.resume() && MissedTheEnd(join)) return JobFinished(join.job());
  if (const auto found = jobs_.find(join.job()); found != jobs_.end()) {
    Job& job = *found->second;
    if (job.size() != size && !join.resume()) job.AbandonIfEmpty(now);
    if (!RemoveIfEnded(job)) return job.Join(stream, join, now);
  }
  if (join.resume()) return NotAMember(join);
  if (auto error = CheckLimits(join, context_->config, jobs_.size(), ranks_)) return error;
  Job& job = Add(join.job(), size);
  std::optional<Error> refusal = job.Join(stream, join, now);
  job.AbandonIfEmpty(now);
  RemoveIfEnded(job);
  return refusal;
}

// Whether the worker belongs to a job that has finished, rather than to a new one of its name.
bool Coordinator::MissedTheEnd(const v1::Join& join) const {
  const bool waited_before = join.run() == 0 && TermsAhead(join) < 0;
  return std::ranges::any_of(finished_, [&](const Finished& job) {
    return job.name == join.job() && (job.run == join.run() || waited_before ||
                                      std::ranges::count(job.spares, join.incarnation()) > 0);
  });
}

// Positive if the worker has met a later leader of this store, and negative if an earlier.
int Coordinator::TermsAhead(const v1::Join& join) const {
  const v1::Leadership& met = join.leadership();
  const std::optional<v1::Leadership>& own = context_->leadership;
  if (!own || met.store() != own->store() || met.term() == own->term()) return 0;
  return met.term() > own->term() ? 1 : -1;
}

Job& Coordinator::Add(const std::string& name, const JobSize& size) {
  ranks_ += size.max;
  context_->streams.Report({Event::Kind::kJobStarted, name});
  return *(jobs_[name] = std::make_unique<Job>(name, size, *context_));
}

bool Coordinator::RemoveIfEnded(Job& job) {
  if (!job.ended()) return false;
  context_->streams.Info("job " + Quote(job.name()) + " ended");
  context_->streams.Report({Event::Kind::kJobEnded, job.name()});
  if (job.finished()) finished_.push_back({job.name(), job.run(), job.spares()});
  if (finished_.size() > kFinishedRuns) finished_.pop_front();
  ranks_ -= job.size().max;
  jobs_.erase(jobs_.find(job.name()));
  return true;
}

}  // namespace gradcoord::server
