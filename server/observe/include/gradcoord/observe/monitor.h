#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradcoord/observe/job_log.h"
#include "gradcoord/server/observer.h"

namespace gradcoord::observe {

// What outlives a job. Like a JobLog, it is a value that readers copy.
struct CoordinatorLog {
  // Of jobs that have ended, and again of refused Joins that found no job.
  static constexpr size_t kIncidents = 32;

  WallTime started;
  server::Observer::Role role = server::Observer::Role::kStandby;
  uint64_t term = 0;
  uint64_t terms_led = 0;
  uint64_t store_writes = 0;
  uint64_t failed_store_writes = 0;
  std::shared_ptr<prometheus::Histogram> store_durations;
  std::map<ErrorKind, uint64_t> refusals;
  std::vector<Incident> of_ended_jobs;
  std::vector<Incident> of_no_job;
};

// Keeps what the metrics and the status page show, in bounded memory. Thread-safe: a reader holds
// the lock only to copy one log, so none can hold up a round. The server shares ownership of it, as
// its observer.
class Monitor final : public server::Observer {
 public:
  explicit Monitor(std::function<WallTime()> clock = [] {
    return std::chrono::system_clock::now();
  });

  void OnEvents(std::span<const server::Event> events) override;
  void OnRole(Role role, uint64_t term) override;
  void OnStoreWrite(bool ok, Time duration) override;

  WallTime now() const { return clock_(); }
  CoordinatorLog coordinator() const;
  std::optional<JobLog> job(const std::string& name) const;

  // Empty if there is no such job. It is far larger than the log, and only a plot needs it.
  History history(const std::string& job) const;

 private:
  struct Job {
    JobLog log;
    History history;
  };

  const std::function<WallTime()> clock_;
  mutable std::mutex mutex_;  // Guards the rest.
  CoordinatorLog log_;
  std::map<std::string, Job> jobs_;
};

}  // namespace gradcoord::observe
