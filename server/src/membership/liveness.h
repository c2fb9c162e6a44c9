#pragma once

#include <array>
#include <optional>

#include "gradcoord/server/config.h"
#include "membership/current_epoch.h"
#include "membership/workers.h"

namespace gradcoord::server {

// The timers that say when a job's workers are overdue. It only judges: its Job, which owns it,
// acts. Not thread-safe.
//
// Time in which a worker could not have reached this coordinator is not held against it: none
// before the first Join after a takeover, and none before the lease was regained.
class Liveness {
 public:
  Liveness(Workers& workers, const CurrentEpoch& epoch, const Config& config)
      : workers_(workers), epoch_(epoch), config_(config) {}

  void OnTakeover(Time now);
  void OnContact(Time now);  // Any Join, even one that is refused.
  void OnAdmitted(Time now) { last_attended_ = now; }
  void OnStreamGone(Worker& worker, Time now) const;
  void OnEpochFormed() { change_since_.reset(); }
  void OnLeaseRegained(Time now);
  void OnTick(Time now);

  // Whether the lease came back too recently for a closed stream or a slow store to count.
  bool lenient(Time now) const { return now < lenient_until_; }

  // While the coordinator has its lease.
  bool Abandoned(Time now) const { return now - last_attended_ >= config_.abandon_timeout; }
  std::array<Eviction, 4> FindOverdue(Time now);  // One for each reason. Most name nobody.

  // While it has none: whether to send the workers to look for another leader now.
  bool SearchIsDue(Time now);

 private:
  void RestartTimers(Time now);

  Workers& workers_;
  const CurrentEpoch& epoch_;
  const Config& config_;

  bool contacted_ = true;  // False from a takeover until the first Join.
  Time last_attended_{};
  Time lenient_until_{};
  Time next_look_{};                  // For overdue workers, in a very large job.
  std::optional<Time> change_since_;  // While workers wait for the members to rejoin.
  std::optional<Time> next_search_;
};

}  // namespace gradcoord::server
