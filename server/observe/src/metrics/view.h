#pragma once

#include <functional>
#include <set>
#include <string_view>
#include <vector>

#include "gradcoord/observe/job_status.h"
#include "gradcoord/observe/monitor.h"

namespace gradcoord::observe {

// Whether a caller may see a job. An empty function sees everything.
using JobFilter = std::function<bool(std::string_view job)>;

struct JobView {
  const Monitor& monitor;  // For the history.
  const v1::JobStatus& status;
  JobLog log;
  std::set<int> awaited = AwaitedRanks(status);
  const v1::GroupStatus::OpenRound* oldest = OldestRound(status);
  Time wait = std::chrono::milliseconds(oldest != nullptr ? oldest->age_ms() : 0);
};

// All that one caller may see, at one moment. It points into what it was made from.
// The Site makes one for each request, and only that request's thread uses it.
struct View {
  View(const Monitor& monitor, const v1::StatusReply& snapshot, const JobFilter& filter);

  const v1::StatusReply& status;
  bool sees_all;
  WallTime now;
  CoordinatorLog log;
  std::vector<JobView> jobs;  // By name.
};

}  // namespace gradcoord::observe
