#include "gradcoord/server/coordinator.h"

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <utility>

#include "budget.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/version.h"
#include "membership/admission.h"
#include "membership/job.h"
#include "membership/job_status.h"
#include "membership/record.h"
#include "streams.h"

namespace gradcoord::server {
namespace {

using std::to_string;

constexpr size_t kFinishedRuns = 1024;
constexpr size_t kStatusBytes = limits::kReplyBytes / 4;

}  // namespace

// Routes each stream to its job, and keeps the number of jobs and ranks within the limits.
class Coordinator::Impl {
 public:
  Impl(const Config& config, StoreState store)
      : config_(config), store_(std::move(store)), budget_(config_.max_bytes, "--max-bytes") {}

  // The limits on jobs and ranks do not apply, because a running job must not be lost to them.
  std::optional<Error> Restore(const v1::JobRecord& record, Time now) {
    if (auto error = CheckRecord(record)) return error;
    if (jobs_.contains(record.job())) return ArgumentError("its job is known already");
    Add(record.job(), SizeOf(record)).Restore(record, now);
    return std::nullopt;
  }

  void OnStored(const std::string& name, const std::optional<std::string>& failure, Time now) {
    const auto found = jobs_.find(name);
    if (found == jobs_.end()) return;
    found->second->OnStored(failure, now);
    RemoveIfEnded(*found->second);
  }

  void SetLease(bool held, Time now, const std::string& why) {
    store_.lease_trouble = why;
    if (std::exchange(store_.has_lease, held) || !held) return;
    for (auto& [name, job] : jobs_) job->OnLeaseRegained(now);
  }

  void Watch() { streams_.Watch(); }

  void OnOpen(StreamId stream, Time now) {
    streams_.Open(stream, now);
    if (streams_.unbound().size() > config_.max_ranks) {
      Dismiss(stream, {ErrorKind::kUnavailable, "too many streams are waiting to join"}, now);
    }
  }

  void OnMessage(StreamId stream, const v1::WorkerMessage& message, Time now) {
    const Streams::Binding* bound = streams_.Find(stream);
    if (bound == nullptr && !streams_.unbound().contains(stream)) return;
    if (message.has_join()) {
      if (auto error = Join(stream, bound, message.join(), now)) {
        if (error->kind == ErrorKind::kJoin) streams_.Warn(message.join().job(), 0, *error);
        Dismiss(stream, *error, now);
      }
    } else if (message.body_case() == v1::WorkerMessage::BODY_NOT_SET) {
      Dismiss(stream, {ErrorKind::kArgument, "a message is empty, or newer than this coordinator"},
              now);
    } else if (bound == nullptr) {
      Dismiss(stream, {ErrorKind::kArgument, "a stream must begin with Join"}, now);
    } else {
      Job& job = *bound->job;
      job.OnMessage(bound->worker, message, now);
      RemoveIfEnded(job);
    }
  }

  void Dismiss(StreamId stream, const Error& error, Time now) {
    if (Drop(stream, now)) streams_.Dismiss(stream, error);
  }

  // Returns whether the stream was open.
  bool Drop(StreamId stream, Time now) {
    const Streams::Binding* bound = streams_.Find(stream);
    if (bound != nullptr) bound->job->OnStreamGone(bound->worker, now);
    const bool open = bound != nullptr || streams_.unbound().contains(stream);
    streams_.Forget(stream);
    return open;
  }

  void OnTick(Time now) {
    std::vector<StreamId> idle;
    for (const auto& [stream, opened] : streams_.unbound()) {
      if (now - opened >= config_.silence_timeout) idle.push_back(stream);
    }
    for (const StreamId stream : idle) {
      Dismiss(stream, {ErrorKind::kUnavailable, "the stream sent no Join in time"}, now);
    }
    for (auto next = jobs_.begin(); next != jobs_.end();) {
      Job& job = *(next++)->second;
      job.Tick(now);
      RemoveIfEnded(job);
    }
  }

  v1::StatusReply Status(const v1::StatusRequest& request, Time now,
                         const JobFilter& may_see) const {
    v1::StatusReply reply;
    reply.set_version(Version());
    if (store_.leadership) *reply.mutable_leadership() = *store_.leadership;
    size_t room = kStatusBytes;
    for (const auto& [name, job] : jobs_) {
      const bool asked = request.job().empty() || request.job() == name;
      if (asked && (!may_see || may_see(name))) ReportJob(*job, now, room, *reply.add_jobs());
    }
    return reply;
  }

  Output& output() { return streams_.output(); }
  size_t bytes_held() const { return budget_.used(); }

 private:
  using Jobs = std::map<std::string, std::unique_ptr<Job>>;

  struct Finished {
    std::string name;
    uint64_t run;
    std::vector<uint64_t> spares;
  };

  std::optional<Error> Join(StreamId stream, const Streams::Binding* bound, const v1::Join& join,
                            Time now) {
    if (auto error = CheckJoin(join)) return error;
    const JobSize size = SizeOf(join);
    if (bound != nullptr &&
        (bound->job->name() != join.job() || bound->worker != bound->job->workers().IdOf(join))) {
      return Error{ErrorKind::kJoin, "cannot join: a stream speaks for one rank of one job"};
    }
    if (TermsAhead(join) > 0) return Error{ErrorKind::kUnavailable, "it has been deposed"};
    if (size.elastic && !join.resume() && MissedTheEnd(join)) return JobFinished(join.job());
    auto found = jobs_.find(join.job());
    if (found != jobs_.end() && found->second->size() != size && !join.resume()) {
      found->second->AbandonIfEmpty(now);
      if (RemoveIfEnded(*found->second)) found = jobs_.end();
    }
    if (found != jobs_.end()) return found->second->Join(stream, join, now);
    if (join.resume()) return NotAMember(join);
    if (auto error = CheckLimits(join, size)) return error;
    Job& job = Add(join.job(), size);
    std::optional<Error> refusal = job.Join(stream, join, now);
    job.AbandonIfEmpty(now);
    RemoveIfEnded(job);
    return refusal;
  }

  // Whether the worker belongs to a job that has finished, rather than to a new one of its name.
  bool MissedTheEnd(const v1::Join& join) const {
    const bool waited_before = join.run() == 0 && TermsAhead(join) < 0;
    return std::any_of(finished_.begin(), finished_.end(), [&](const Finished& job) {
      return job.name == join.job() && (job.run == join.run() || waited_before ||
                                        std::find(job.spares.begin(), job.spares.end(),
                                                  join.incarnation()) != job.spares.end());
    });
  }

  // Positive if the worker has met a later leader of this store, and negative if an earlier.
  int TermsAhead(const v1::Join& join) const {
    const v1::Leadership& met = join.leadership();
    if (!store_.leadership || met.store() != store_.leadership->store()) return 0;
    const uint64_t term = store_.leadership->term();
    return met.term() == term ? 0 : met.term() > term ? 1 : -1;
  }

  Job& Add(const std::string& name, const JobSize& size) {
    ranks_ += size.max;
    streams_.Report({Event::Kind::kJobStarted, name});
    return *(jobs_[name] = std::make_unique<Job>(name, size, config_, store_, streams_, budget_));
  }

  std::optional<Error> CheckLimits(const v1::Join& join, const JobSize& size) const {
    std::string limit;
    if (jobs_.size() >= config_.max_jobs) {
      limit = FormatCount(static_cast<int64_t>(config_.max_jobs), "job") + " (--max-jobs)";
    } else if (ranks_ + size.max > config_.max_ranks) {
      limit = to_string(config_.max_ranks) + " ranks (--max-ranks), and " + to_string(ranks_) +
              " are taken";
    } else {
      return std::nullopt;
    }
    return Error{ErrorKind::kJoin,
                 "job " + Quote(join.job()) + " cannot start: the coordinator's limit is " + limit +
                     ". Raise it, or wait for another job to end.",
                 size.elastic ? std::vector<int>() : std::vector{join.rank()}};
  }

  bool RemoveIfEnded(Job& job) {
    if (!job.ended()) return false;
    streams_.Info("job " + Quote(job.name()) + " ended");
    streams_.Report({Event::Kind::kJobEnded, job.name()});
    if (job.finished()) finished_.push_back({job.name(), job.run(), job.spares()});
    if (finished_.size() > kFinishedRuns) finished_.pop_front();
    ranks_ -= job.size().max;
    jobs_.erase(jobs_.find(job.name()));
    return true;
  }

  const Config config_;
  StoreState store_;
  Budget budget_;
  Streams streams_;
  Jobs jobs_;
  size_t ranks_ = 0;  // The jobs' largest sizes, in all.
  // So that a worker which was cut off meanwhile does not start its job again.
  std::deque<Finished> finished_;
};

Coordinator::Coordinator(const Config& config)
    : impl_(std::make_unique<Impl>(config, StoreState{})) {}

Coordinator::Coordinator(const Config& config, const v1::Leadership& leadership,
                         std::optional<size_t> max_record_bytes)
    : impl_(std::make_unique<Impl>(config, StoreState{leadership, max_record_bytes})) {}

Coordinator::~Coordinator() = default;

std::optional<std::string> Coordinator::Restore(const v1::JobRecord& record, Time now) {
  if (auto error = impl_->Restore(record, now)) return std::move(error->message);
  return std::nullopt;
}

void Coordinator::OnStored(const std::string& job, const std::optional<std::string>& failure,
                           Time now) {
  impl_->OnStored(job, failure, now);
}

void Coordinator::SetLease(bool held, Time now, const std::string& why) {
  impl_->SetLease(held, now, why);
}

void Coordinator::Watch() { impl_->Watch(); }

void Coordinator::Dismiss(StreamId stream, const Error& error, Time now) {
  impl_->Dismiss(stream, error, now);
}

void Coordinator::OnOpen(StreamId stream, Time now) { impl_->OnOpen(stream, now); }

void Coordinator::OnMessage(StreamId stream, const v1::WorkerMessage& message, Time now) {
  impl_->OnMessage(stream, message, now);
}

void Coordinator::OnUnparsable(StreamId stream, Time now) {
  impl_->Dismiss(stream, {ErrorKind::kArgument, "a message is not a valid WorkerMessage"}, now);
}

void Coordinator::OnClose(StreamId stream, Time now) { impl_->Drop(stream, now); }

void Coordinator::OnTick(Time now) { impl_->OnTick(now); }

Output& Coordinator::output() { return impl_->output(); }

v1::StatusReply Coordinator::Status(const v1::StatusRequest& request, Time now,
                                    const JobFilter& may_see) const {
  return impl_->Status(request, now, may_see);
}

size_t Coordinator::bytes_held() const { return impl_->bytes_held(); }

}  // namespace gradcoord::server
