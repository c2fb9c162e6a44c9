#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "gradcoord/observe/job_status.h"
#include "gradcoord/observe/monitor.h"

namespace gradcoord::observe {

// Whether a caller may see a job. An empty function sees everything.
using JobFilter = std::function<bool(std::string_view job)>;

inline Time Milliseconds(int64_t count) { return std::chrono::milliseconds(count); }

// It is in the epoch, and says where it is.
bool Reports(const v1::MemberStatus& member);

// It evaluates, compiles or saves, which may take long.
bool IsBusy(const v1::MemberStatus& member);

// Its recent time for a step, without its waits: in all, or in one phase.
Time WorkOf(const v1::MemberStatus& member);
Time WorkOf(const v1::MemberStatus& member, v1::Phase phase);

// The phases that count as work, in the order of a step.
inline constexpr v1::Phase kWorkPhases[] = {
    v1::PHASE_DATA,       v1::PHASE_FORWARD,     v1::PHASE_BACKWARD,   v1::PHASE_OPTIMIZER,
    v1::PHASE_EVALUATION, v1::PHASE_COMPILATION, v1::PHASE_CHECKPOINT, v1::PHASE_OTHER};

// Two ranks that stand for all. Both are null if no rank times its steps.
struct Paces {
  const v1::MemberStatus* median = nullptr;
  const v1::MemberStatus* slowest = nullptr;  // The straggler, if one is named.
};
Paces PacesOf(const v1::JobStatus& job);

struct JobView {
  const Monitor& monitor;  // For the history.
  const v1::JobStatus& status;
  JobLog log;

  // For how long no round has ended and no rank has reported a move, with nobody to wait for. It is
  // zero in a running job that has never trained: one that holds only keys or a membership, as that
  // of torchrun's agents does, is at rest and not stuck.
  Time Idle(WallTime now) const;
};

// All that one caller may see, at one moment. It points into what it was made from.
// The Site makes one for each request, and only that request's thread uses it.
struct View {
  View(const Monitor& monitor, const v1::StatusReply& snapshot, const JobFilter& filter);

  const v1::StatusReply& status;
  bool sees_all;
  WallTime now;
  CoordinatorLog log;
  std::vector<JobView> jobs;                // By name.
  std::vector<const v1::JobStatus*> ended;  // Newest first.
};

}  // namespace gradcoord::observe
