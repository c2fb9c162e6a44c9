#pragma once

#include <cstdint>
#include <optional>
#include <set>

#include "context.h"
#include "gradcoord/v1/record.pb.h"
#include "membership/worker.h"

namespace gradcoord::server {

// When the Join's process began, if the job's name recurs.
std::optional<Time> BirthOf(const v1::Join& join, Time now);

inline bool IsLatecomer(std::optional<Time> born, Time finished_at) {
  return !born || *born < finished_at;
}

// What an elastic job's name stood for before this coordinator formed an epoch of it: a run that
// finished, or one whose record was lost with a coordinator or a store. It keeps new workers from
// starting either of them again. Its Job owns it. Not thread-safe.
//
// Of a lost epoch it knows only what the workers say, and any one of them is enough.
class Past {
 public:
  struct End {
    uint64_t run;
    uint64_t epoch;
    bool for_all;  // See Leave.finishes_job.
  };

  explicit Past(const CoordinatorContext& context) : context_(context) {}

  void FollowFinishedRun(Time finished_at) { finished_at_ = finished_at; }

  // These two only until the first epoch forms.
  void OnJoin(const v1::Join& join, Time now);
  void OnStrayLeft(const v1::Join& join, const v1::Leave& leave);

  // Members of the lost epoch that have not come, and still have time to.
  int Missing(Time now) const;
  // Present if one of them has left with its work done.
  const std::optional<End>& end() const { return end_; }

  // For the epoch `next`, whose members are the workers that have ranks.
  v1::JobRecord::FreshStart Judge(const v1::JobRecord& last, const v1::JobRecord& next,
                                  const WorkerMap& workers) const;

 private:
  const CoordinatorContext& context_;
  std::optional<Time> finished_at_;

  v1::LatestEpoch lost_;
  std::set<uint64_t> returned_;  // The incarnations of its members that have come.
  Time awaited_until_{};
  std::optional<End> end_;
};

}  // namespace gradcoord::server
