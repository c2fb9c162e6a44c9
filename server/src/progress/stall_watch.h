#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "gradcoord/server/config.h"
#include "progress/hold_up.h"

namespace gradcoord::server {

// The timers on an epoch's waits, in rounds and in the engine. Its Epoch owns it. Not thread-safe.
//
//   half of --stall-warning  those that hang are asked for their stacks
//   --stall-warning          the log and the waiting ranks are told who they are, once
//   --stall-timeout          the epoch is to fail
//
// These count the time in which a rank hangs. One that shows life has until --busy-timeout.
class StallWatch {
 public:
  using Groups = std::map<std::string, Group>;

  struct Failure {
    Error error;
    std::vector<int> hung;  // Those of its ranks whose own reports show that they hang.
  };

  StallWatch(Roster& roster, const Config& config) : roster_(roster), config_(config) {}

  std::optional<Failure> Tick(Groups& groups, Time now);

  void Report(const Groups& groups, Time now, v1::JobStatus& status) const;
  // Adds the last stack of every rank, or of those that hang, while `room` bytes remain.
  void ReportStacks(bool all, size_t& room, v1::JobStatus& status) const;

 private:
  Time warning() const { return std::min(config_.stall_warning, config_.stall_timeout); }
  std::optional<Failure> Judge(const HoldUp& hold_up, Time now);
  bool IsReadyToWarn(const HoldUp& hold_up, Time now) const;
  void Warn(const HoldUp& hold_up, Time now);

  Roster& roster_;
  const Config& config_;
  Time next_crossing_check_{};
  // The ranks of the last warning, while waits go on. One hang holds up many rounds and
  // collectives.
  std::optional<std::vector<int>> warned_of_;
};

}  // namespace gradcoord::server
