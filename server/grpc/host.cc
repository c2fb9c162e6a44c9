#include "host.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::server {
namespace {

using std::to_string;

// Anyone who can connect can be refused, and must not be able to flood the log.
constexpr Time kRefusalLineInterval = std::chrono::seconds(1);
// After this a slow takeover goes on behind a standby, which can answer probes and signals.
constexpr Time kStartPatience = std::chrono::seconds(5);

std::string MessageOf(const absl::Status& status) {
  return Printable(std::string{status.message()}, limits::kErrorBytes);
}

// The only clock that outlives a coordinator.
Time WallClock() {
  return std::chrono::duration_cast<Time>(std::chrono::system_clock::now().time_since_epoch());
}

// Of the job's end.
Time AgeOf(const v1::JobRecord& record) {
  const Time now = WallClock();
  const Time ended(std::max(record.finished().unix_time_us(), record.ended_unix_time_us()));
  return now - std::max(std::min(ended, now), Time::zero());
}

std::optional<std::string> CheckStored(const StoredJob& job) {
  v1::JobRecord record;
  if (!record.ParseFromString(job.record)) return "it cannot be parsed";
  if (record.job() != job.job) return "it is another job's";
  const std::optional<Error> error = Coordinator::Check(record);
  return error ? std::optional(error->message) : std::nullopt;
}

}  // namespace

Host::Host(const Config& config, const ServerOptions& options, std::function<void()> wake)
    : config_(config), options_(options) {
  if (options_.store) {
    store_threads_ = std::make_unique<StoreThreads>(
        options_.store, options_.advertise, options_.lease_duration, CheckStored, std::move(wake));
  }
}

void Host::Drain() {
  Output& output = coordinator_->output();
  for (const Output::Notice& notice : output.notices) Say(notice.warning, notice.text);
  for (const Event& event : output.events) {
    if (event.kind == Event::Kind::kRefusal) last_error_ = event.error;
  }
  for (Output::Write& write : output.writes) {
    std::optional<std::string> record;
    if (write.record && write.record->has_finished()) {
      write.record->mutable_finished()->set_unix_time_us(WallClock().count());
    }
    if (write.record && write.record->has_ended_unix_time_us()) {
      write.record->set_ended_unix_time_us((WallClock() - write.age).count());
    }
    if (write.record) record = write.record->SerializeAsString();
    store_threads_->Write(leadership_.term(), std::move(write.job), std::move(record));
  }
  for (std::string& job : output.wanted) store_threads_->Take(leadership_.term(), std::move(job));
  if (options_.observer && !output.events.empty()) options_.observer->OnEvents(output.events);
  output.notices.clear();
  output.writes.clear();
  output.wanted.clear();
  output.events.clear();
}

Message Host::Refresh(Time now) {
  if (!store_threads_) {
    started_ = absl::OkStatus();
    TellRole();
    return nullptr;
  }
  const StoreThreads::Report report = store_threads_->Poll();
  if (leading_ && report.leader.empty() && now < handing_over_until_) return nullptr;

  const bool ended = leading_ && (!report.leading || report.term != leadership_.term());
  if (ended) {
    if (!handing_over_until_)
      Say(true, "deposed: term " + to_string(leadership_.term()) + " is over");
    coordinator_ = std::make_unique<Coordinator>(config_);
    leading_ = false;
  }
  Follow(report);
  const bool began = report.leading && !leading_ && !failed_;
  if (began) Lead();
  if (leading_) {
    SetLease(report.has_lease, now, MessageOf(report.lease_failure));
    TakeJobs(report, now);
    for (const StoreThreads::Written& write : report.news.written) {
      if (options_.observer) options_.observer->OnStoreWrite(write.status.ok(), write.duration);
      const Error failure = {ErrorKind::kUnavailable, MessageOf(write.status)};
      coordinator_->OnStored(write.job, write.status.ok() ? std::nullopt : std::optional(failure),
                             now);
    }
  }
  if ((report.known || now >= kStartPatience) && !started_) started_ = absl::OkStatus();
  TellRole();
  return ended || began ? MakeGoodbye() : nullptr;
}

void Host::Follow(const StoreThreads::Report& report) {
  leadership_.set_store(report.store);
  leadership_.set_term(report.term);
  if (std::exchange(leader_, report.leader) != leader_ && !leader_.empty()) {
    Say(false, (handing_over_until_ ? "handing over: " : "standing by: ") + leader_ +
                   " leads term " + to_string(report.term));
  }
  if (failed_) return;
  // A leader has its jobs in memory, and serves them whatever becomes of the store.
  if (absl::IsDataLoss(report.lease_failure) && !leading_ && !report.leading) {
    return Fail(report.lease_failure);
  }
  const std::string error = MessageOf(report.failure);
  if (std::exchange(store_error_, error) == error) return;
  Say(!error.empty(), error.empty() ? "the store works again" : error);
}

void Host::Lead() {
  coordinator_ =
      std::make_unique<Coordinator>(config_, leadership_, options_.store->MaxRecordBytes());
  coordinator_->BeginTakeover();
  leading_ = has_lease_ = taking_over_ = true;
  jobs_taken_ = 0;
  damaged_.clear();
  Say(false, Leading() + ", and taking the jobs over");
}

void Host::TakeJobs(const StoreThreads::Report& report, Time now) {
  for (const DamagedRecord& record : report.news.set_aside) {
    Say(true, record.problem + ". Other jobs are not affected");
    damaged_[record.key] = record.problem;
    coordinator_->ExpectWorkers(now);
  }
  for (const StoredJob& job : report.news.taken) {
    v1::JobRecord record;
    // It has passed CheckStored.
    if (!job.version.empty() && record.ParseFromString(job.record)) {
      const bool restored = !coordinator_->Restore(record, now, AgeOf(record));
      if (restored && !record.has_finished() && !record.has_ended_unix_time_us()) ++jobs_taken_;
    }
    TellOfDamage(job.job);
    coordinator_->OnTaken(job.job, std::nullopt, now);
  }
  for (const auto& [job, status] : report.news.not_taken) {
    const std::string why = "it cannot take job " + Quote(job) + " over: " + MessageOf(status);
    coordinator_->OnTaken(job, Error{ErrorKind::kUnavailable, why}, now);
  }
  if (!report.has_all_jobs || !std::exchange(taking_over_, false)) return;
  Say(false, Leading() + ", with " + FormatCount(jobs_taken_, "job") + " taken over");
  coordinator_->EndTakeover(now);
}

// A damaged record need not name its job, so that is known only when a worker comes.
void Host::TellOfDamage(const std::string& job) {
  if (damaged_.empty()) return;
  if (const auto damage = damaged_.extract(options_.store->KeyOf(job))) {
    coordinator_->OnDamaged(job, damage.mapped());
  }
}

std::string Host::Leading() const {
  return "leading term " + to_string(leadership_.term()) + " of " + options_.store->Name() +
         " as " + options_.advertise;
}

void Host::SetLease(bool held, Time now, const std::string& why) {
  coordinator_->SetLease(held, now, why);
  if (std::exchange(has_lease_, held) == held || handing_over_until_) return;
  Say(!held, held ? "the lease is renewed"
                  : "the lease has run out: rounds go on, but nobody is evicted and no epoch forms "
                    "until it is renewed");
}

void Host::HandOver(Time patience, Time now) {
  handing_over_until_ = now + patience;
  if (leading_) SetLease(false, now);
  store_threads_->Resign();
}

void Host::Fail(const absl::Status& status) {
  failed_ = true;
  store_error_ = MessageOf(status);
  store_threads_->Resign();
  if (!started_) {
    started_ = status;
  } else if (options_.on_fatal) {
    options_.on_fatal(status);
  } else {
    Say(true, store_error_);
  }
}

void Host::TellRole() {
  using Role = Observer::Role;
  const Role role = !leading_    ? Role::kStandby
                    : has_lease_ ? Role::kLeader
                                 : Role::kLeaderWithoutLease;
  const std::pair now(role, leadership_.term());
  if (!options_.observer || std::exchange(told_role_, now) == now) return;
  options_.observer->OnRole(role, leadership_.term());
}

void Host::OnMessage(StreamId stream, const v1::WorkerMessage& message, Time now) {
  if (leading_ && message.has_join()) TellOfDamage(message.join().job());
  if (leading_) return coordinator_->OnMessage(stream, message, now);
  coordinator_->OnClose(stream, now);
  coordinator_->output().sends.push_back({stream, MakeGoodbye()});
}

Message Host::MakeGoodbye() const {
  std::string why = "it is a standby, and ";
  if (leading_) {
    why = "it has just taken over";
  } else if (!leader_.empty()) {
    why += "the leader is " + Printable(leader_, limits::kReasonBytes);
  } else if (handing_over_until_) {
    why = "it is stopping";
  } else {
    why += store_error_.empty() ? "no coordinator leads yet" : "cannot use its store";
  }
  auto message = std::make_shared<v1::CoordinatorMessage>();
  proto::Encode(Error{ErrorKind::kUnavailable, why}, *message->mutable_goodbye()->mutable_error());
  if (IsUtf8(leader_)) message->mutable_goodbye()->set_leader(leader_);
  return message;
}

void Host::OnRefused(const std::string& peer, const absl::Status& reason, Time now) {
  const Error error = {ErrorKind::kAuth, "refused a call from " + peer + ": " + MessageOf(reason)};
  if (options_.observer) {
    const Event event = {.kind = Event::Kind::kRefusal, .error = error};
    options_.observer->OnEvents({&event, 1});
  }
  if (now < next_refusal_line_) {
    ++unlogged_refusals_;
    return;
  }
  next_refusal_line_ = now + kRefusalLineInterval;
  const int64_t more = std::exchange(unlogged_refusals_, 0);
  Say(true, error.message + (more == 0 ? "" : " (after " + to_string(more) + " not logged)"));
}

v1::StatusReply Host::Status(const v1::StatusRequest& request, Time now,
                             const JobFilter& may_see) const {
  v1::StatusReply reply = coordinator_->Status(request, now, may_see);
  if (!store_threads_) return reply;
  *reply.mutable_leadership() = leadership_;
  reply.set_standby(!leading_);
  reply.set_leader(Printable(leading_ ? options_.advertise : leader_, limits::kReasonBytes));
  // The cause may name another's job.
  const bool hidden = may_see && !store_error_.empty();
  reply.set_store_error(hidden ? "the coordinator's log says why" : store_error_);
  return reply;
}

v1::DrainReply Host::DrainWorkers(const v1::DrainRequest& request, Time now) {
  if (leading_) return coordinator_->Drain(request, now);
  v1::DrainReply reply;
  reply.set_standby(true);
  reply.set_leader(Printable(leader_, limits::kReasonBytes));
  return reply;
}

void Host::Say(bool warning, const std::string& text) const {
  if (!options_.log) return;
  spdlog::log(warning ? spdlog::level::warn : spdlog::level::info,
              Printable(text, limits::kErrorBytes));
}

}  // namespace gradcoord::server
