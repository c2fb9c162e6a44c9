#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "context.h"
#include "takeover/stored_record.h"

namespace gradcoord::server {

// Jobs that have ended: their post-mortems, and which were elastic and finished, so that no worker
// starts one of those again. They count against no limit. The Coordinator owns it. Not thread-safe.
//
// A name is finished until nobody has come for --abandon-timeout. It has a post-mortem for a week,
// while it is among the newest --keep-ended. Its record stays in the store while either holds, or
// until a new job writes over it. While a Job has the name, only that Job writes.
class EndedJobs {
 public:
  explicit EndedJobs(CoordinatorContext& context) : context_(context) {}

  // The store has `record`, which says that the job has ended.
  void Add(v1::JobRecord record, Time finished_at, Time ended_at);
  void Forget(const std::string& job) { names_.erase(job); }  // Its record has been replaced.
  bool Has(const std::string& job) const { return names_.contains(job); }

  // Empty unless the name is that of a finished job.
  std::optional<Time> FinishedAt(const std::string& job) const;

  // JobFinished, if the worker belongs to a run that has finished rather than to a new one.
  std::optional<Error> MissedTheEnd(const v1::Join& join) const;

  // For a Join to a name that has had no epoch since. Says why it cannot be taken, or nothing.
  std::optional<Error> OnJoin(const v1::Join& join, Time now);

  void OnStored(const std::string& job, const std::optional<Error>& failure, Time now);
  void Tick(Time now, const std::function<bool(const std::string&)>& has_job);

  // Adds the post-mortems of the `wanted` names, newest first, while `room` bytes remain.
  void Report(const std::function<bool(const std::string&)>& wanted, Time now, size_t& room,
              google::protobuf::RepeatedPtrField<v1::JobStatus>& jobs) const;

 private:
  struct Run {
    std::string job;
    uint64_t run;
    uint64_t epoch;
    v1::JobRecord::Finished finished;
  };

  struct Name {
    v1::JobRecord record;  // Without its members. It has lost what has expired.
    Time finished_at;
    Time ended_at;
    Time last_used;
    uint64_t serial = 0;
    std::optional<StoredRecord> change;  // While the store has yet to follow.
  };

  // A name's time and its serial, since many jobs may end in one tick.
  using Moment = std::pair<Time, uint64_t>;

  // The latest `time` among the names that are `counted` which must go, for only `most` to stay.
  Moment Cutoff(bool (v1::JobRecord::*counted)() const, Time Name::*time, size_t most) const;

  CoordinatorContext& context_;
  std::deque<Run> runs_;  // The latest, however old: a frozen worker may wake at any time.
  std::map<std::string, Name> names_;
  uint64_t added_ = 0;
};

}  // namespace gradcoord::server
