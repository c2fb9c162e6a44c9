#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "gradcoord/v1/status.pb.h"
#include "metrics/coordinator_log.h"

namespace gradcoord::observe {

// Whether a caller may see a job. An empty function sees everything.
using JobFilter = std::function<bool(std::string_view job)>;

struct JobView {
  const v1::JobStatus* status;
  std::shared_ptr<const JobLog> log;
  Tally tally;
  const v1::GroupStatus* longest_wait = nullptr;  // The group whose open round is the oldest.
  const v1::GroupStatus* whole_job = nullptr;     // The group of all ranks.
  std::vector<int> awaited;                       // Ranks that some open round lacks, ascending.

  Time wait() const;
};

// All that one caller may see, at one moment. It points into the snapshot that it was made from.
// The Site makes one for each request, and only that request's thread uses it.
struct View {
  View(const CoordinatorLog& source, const v1::StatusReply& snapshot, JobFilter filter,
       WallTime time);

  bool sees_all() const { return !may_see; }

  // Of jobs that have ended or never started.
  std::vector<Incident> PastIncidents() const;

  const CoordinatorLog& log;
  const v1::StatusReply& status;
  JobFilter may_see;
  WallTime now;
  CoordinatorLog::Totals totals;
  std::vector<JobView> jobs;  // By name.
};

// "running", from STATE_RUNNING.
std::string StateWord(v1::JobStatus::State state);
std::string StateWord(v1::MemberStatus::State state);

inline std::span<const int> Span(const google::protobuf::RepeatedField<int32_t>& ranks) {
  return {ranks.data(), static_cast<size_t>(ranks.size())};
}

}  // namespace gradcoord::observe
