#include "metrics/coordinator_log.h"

#include <utility>

namespace gradcoord::observe {

CoordinatorLog::CoordinatorLog(WallTime now)
    : store_durations_({0.001, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10}),
      totals_{.started = now} {}

void CoordinatorLog::Record(std::span<const server::Event> events, WallTime now) {
  using Kind = server::Event::Kind;
  const std::lock_guard lock(mutex_);
  for (const server::Event& event : events) {
    if (event.kind == Kind::kRefusal && event.error) Count(event.error->kind, totals_.refusals);
    const auto found = jobs_.find(event.job);
    if (event.kind == Kind::kJobStarted) {
      if (found != jobs_.end()) jobs_.erase(found);
      auto log = std::make_shared<JobLog>(event.job, now);
      jobs_.emplace(log->name(), log);
    } else if (found == jobs_.end()) {
      if (event.kind == Kind::kRefusal && event.error) {
        Remember(IncidentOf(event, now), kIncidents, of_no_job_);
      }
    } else if (event.kind == Kind::kJobEnded) {
      // The error that ended a job is what its owner comes to read.
      for (Incident& incident : found->second->incidents()) {
        Remember(std::move(incident), kIncidents, of_ended_jobs_);
      }
      jobs_.erase(found);
    } else {
      found->second->Record(event, now);
    }
  }
}

void CoordinatorLog::SetRole(Role role, uint64_t term) {
  const std::lock_guard lock(mutex_);
  if (role == Role::kStandby) {
    jobs_.clear();
  } else if (totals_.role == Role::kStandby || totals_.term != term) {
    ++totals_.terms_led;
  }
  totals_.role = role;
  totals_.term = term;
}

void CoordinatorLog::RecordStoreWrite(bool ok, Time duration) {
  store_durations_.Observe(Seconds(duration));
  const std::lock_guard lock(mutex_);
  ++(ok ? totals_.store_writes : totals_.failed_store_writes);
}

CoordinatorLog::Totals CoordinatorLog::totals() const {
  const std::lock_guard lock(mutex_);
  return totals_;
}

std::vector<std::shared_ptr<const JobLog>> CoordinatorLog::jobs() const {
  std::vector<std::shared_ptr<const JobLog>> jobs;
  const std::lock_guard lock(mutex_);
  jobs.reserve(jobs_.size());
  for (const auto& [name, log] : jobs_) jobs.push_back(log);
  return jobs;
}

std::vector<Incident> CoordinatorLog::incidents() const {
  const std::lock_guard lock(mutex_);
  std::vector<Incident> incidents = of_ended_jobs_;
  incidents.insert(incidents.end(), of_no_job_.begin(), of_no_job_.end());
  return incidents;
}

}  // namespace gradcoord::observe
