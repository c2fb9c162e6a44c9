#pragma once

#include <prometheus/histogram.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "gradcoord/server/observer.h"
#include "metrics/job_log.h"

namespace gradcoord::observe {

// What is known of the coordinator, and of each of its jobs. Thread-safe. The Monitor owns it. The
// server writes to it, and the threads of HTTP requests read.
class CoordinatorLog {
 public:
  using Role = server::Observer::Role;

  // Of jobs that have ended, and again of refused Joins that found no job.
  static constexpr size_t kIncidents = 32;

  // What outlives a job.
  struct Totals {
    WallTime started;
    Role role = Role::kStandby;
    uint64_t term = 0;
    uint64_t terms_led = 0;
    uint64_t store_writes = 0;
    uint64_t failed_store_writes = 0;
    KindCounts refusals{};
  };

  explicit CoordinatorLog(WallTime now);

  void Record(std::span<const server::Event> events, WallTime now);
  void SetRole(Role role, uint64_t term);
  void RecordStoreWrite(bool ok, Time duration);

  Totals totals() const;
  // By name.
  std::vector<std::shared_ptr<const JobLog>> jobs() const;
  // Those that belong to none of `jobs`.
  std::vector<Incident> incidents() const;
  const prometheus::Histogram& store_durations() const { return store_durations_; }

 private:
  prometheus::Histogram store_durations_;

  mutable std::mutex mutex_;  // Guards the rest. It is taken before a JobLog's.
  Totals totals_;
  std::map<std::string_view, std::shared_ptr<JobLog>> jobs_;  // A key is its log's name.
  std::vector<Incident> of_ended_jobs_;
  std::vector<Incident> of_no_job_;
};

}  // namespace gradcoord::observe
