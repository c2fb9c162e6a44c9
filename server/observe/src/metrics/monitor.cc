#include "gradcoord/observe/monitor.h"

#include <utility>

namespace gradcoord::observe {

Monitor::Monitor(std::function<WallTime()> clock) : clock_(std::move(clock)), log_{clock_()} {
  log_.store_durations = std::make_shared<prometheus::Histogram>(
      std::vector<double>{0.001, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10});
}

void Monitor::OnEvents(std::span<const server::Event> events) {
  using Kind = server::Event::Kind;
  const WallTime now = clock_();
  const std::lock_guard lock(mutex_);
  for (const server::Event& event : events) {
    const bool refusal = event.kind == Kind::kRefusal && event.error;
    if (refusal) ++log_.refusals[event.error->kind];
    const auto found = jobs_.find(event.job);
    if (event.kind == Kind::kJobStarted) {
      jobs_.insert_or_assign(event.job, Job{JobLog{now}});
    } else if (found == jobs_.end()) {
      if (refusal) Remember(IncidentOf(event, now), CoordinatorLog::kIncidents, log_.of_no_job);
    } else if (event.kind == Kind::kJobEnded) {
      // Its post-mortem has only the first cause, and none of the errors that it outlived.
      for (Incident& incident : found->second.log.incidents) {
        Remember(std::move(incident), CoordinatorLog::kIncidents, log_.of_ended_jobs);
      }
      jobs_.erase(found);
    } else {
      found->second.log.Record(event, now, found->second.history);
    }
  }
}

void Monitor::OnRole(Role role, uint64_t term) {
  const std::lock_guard lock(mutex_);
  if (role == Role::kStandby) {
    jobs_.clear();
  } else if (log_.role == Role::kStandby || log_.term != term) {
    ++log_.terms_led;
  }
  log_.role = role;
  log_.term = term;
}

void Monitor::OnStoreWrite(bool ok, Time duration) {
  const std::lock_guard lock(mutex_);
  log_.store_durations->Observe(Seconds(duration));
  ++(ok ? log_.store_writes : log_.failed_store_writes);
}

CoordinatorLog Monitor::coordinator() const {
  const std::lock_guard lock(mutex_);
  return log_;
}

std::optional<JobLog> Monitor::job(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  const auto found = jobs_.find(name);
  return found == jobs_.end() ? std::nullopt : std::optional(found->second.log);
}

History Monitor::history(const std::string& job) const {
  const std::lock_guard lock(mutex_);
  const auto found = jobs_.find(job);
  return found == jobs_.end() ? History() : found->second.history;
}

}  // namespace gradcoord::observe
