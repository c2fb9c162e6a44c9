#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "context.h"
#include "takeover/stored_record.h"

namespace gradcoord::server {

// Elastic jobs that have finished, so that no worker starts one again. They count against no limit.
// The Coordinator owns it. Not thread-safe.
//
// A name's record stays in the store until nobody has come for --abandon-timeout, or a new job
// writes over it. While a Job has the name, only that Job writes.
class FinishedJobs {
 public:
  explicit FinishedJobs(CoordinatorContext& context) : context_(context) {}

  // The store has `record`, which says that the job has finished.
  void Add(const v1::JobRecord& record, Time finished_at, Time last_used);
  void Forget(const std::string& job) { names_.erase(job); }  // Its record has been replaced.

  // Empty unless the name is that of a finished job.
  std::optional<Time> FinishedAt(const std::string& job) const;

  // JobFinished, if the worker belongs to a run that has finished rather than to a new one.
  std::optional<Error> MissedTheEnd(const v1::Join& join) const;

  // For a Join to a name that has had no epoch since. Says why it cannot be taken, or nothing.
  std::optional<Error> OnJoin(const v1::Join& join, Time now);

  void OnStored(const std::string& job, const std::optional<Error>& failure, Time now);
  void Tick(Time now, const std::function<bool(const std::string&)>& has_job);

 private:
  struct Run {
    std::string job;
    uint64_t run;
    uint64_t epoch;
    v1::JobRecord::Finished finished;
  };

  struct Name {
    Time finished_at;
    Time last_used;
    std::optional<StoredRecord> removal;  // Once it has expired.
  };

  CoordinatorContext& context_;
  std::deque<Run> runs_;  // The latest, however old: a frozen worker may wake at any time.
  std::map<std::string, Name> names_;
};

}  // namespace gradcoord::server
