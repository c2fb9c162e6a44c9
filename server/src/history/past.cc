#include "history/past.h"

#include <algorithm>
#include <chrono>

namespace gradcoord::server {

using v1::JobRecord;

std::optional<Time> BirthOf(const v1::Join& join, Time now) {
  constexpr Time kOldest = std::chrono::years(100);
  if (!join.has_age_us()) return std::nullopt;
  return now - std::clamp(Time(join.age_us()), Time::zero(), kOldest);
}

void Past::OnJoin(const v1::Join& join, Time now) {
  // What it heard while the last run was ending is not of a lost epoch.
  if (finished_at_ && !IsLatecomer(BirthOf(join, now), *finished_at_)) return;
  const int members = std::clamp(join.latest().members(), 0, join.max_workers());
  if (join.latest().number() > lost_.number()) {
    lost_.set_number(join.latest().number());
    lost_.set_members(members);
    returned_.clear();
    awaited_until_ = now + context_.config.silence_timeout;
  } else if (join.latest().number() == lost_.number()) {
    lost_.set_members(std::min(lost_.members(), members));  // An epoch only loses members.
  }
  if (join.epoch() == lost_.number() && std::ssize(returned_) < lost_.members()) {
    returned_.insert(join.incarnation());
  }
}

void Past::OnStrayLeft(const v1::Join& join, const v1::Leave& leave) {
  if (join.epoch() < lost_.number() || (leave.unfinished() && !leave.finishes_job())) return;
  end_ = {join.run(), join.epoch(), leave.finishes_job() || (end_ && end_->for_all)};
}

int Past::Missing(Time now) const {
  if (now >= awaited_until_) return 0;
  return std::max(lost_.members() - static_cast<int>(returned_.size()), 0);
}

JobRecord::FreshStart Past::Judge(const JobRecord& last, const JobRecord& next,
                                  const WorkerMap& workers) const {
  // Holders whose shards do not make a whole have nothing better than a fresh start.
  if (!next.holders().empty()) return JobRecord::FRESH_START_ALLOWED;
  const bool first = last.epoch() == 0;
  bool late = finished_at_ && (first || last.fresh_start() == JobRecord::FRESH_START_LATECOMERS);
  bool missing = first && lost_.members() > 0 && returned_.empty();
  for (const auto& [id, worker] : workers) {
    if (!worker.rank) continue;
    late = late && IsLatecomer(worker.born, *finished_at_);
    // It lasts as long as those who were told so. Workers that are started after them may begin.
    missing = missing || (last.fresh_start() == JobRecord::FRESH_START_MEMBERS_MISSING &&
                          worker.join.run() == last.run());
  }
  if (late) return JobRecord::FRESH_START_LATECOMERS;
  return missing ? JobRecord::FRESH_START_MEMBERS_MISSING : JobRecord::FRESH_START_ALLOWED;
}

}  // namespace gradcoord::server
