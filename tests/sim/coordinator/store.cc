#include "store.h"

namespace gradcoord::sim {

bool Store::SwapLease(Lease lease) {
  if (lease.version != lease_.version) return false;
  lease_ = lease;
  lease_.version = ++last_version_;
  return true;
}

std::vector<std::string> Store::List() const {
  std::vector<std::string> names;
  names.reserve(jobs_.size());
  for (const auto& [name, entry] : jobs_) names.push_back(name);
  return names;
}

Store::Entry Store::Fence(const std::string& job, uint64_t term) {
  const auto found = jobs_.find(job);
  if (found == jobs_.end()) return {};
  Entry& entry = found->second;
  if (entry.term <= term) {
    entry.term = term;
    entry.version = ++last_version_;
  }
  return entry;
}

Store::Swapped Store::SwapJob(const std::string& job, const std::optional<v1::JobRecord>& record,
                              uint64_t term, uint64_t version) {
  const auto found = jobs_.find(job);
  if (found == jobs_.end() && version != 0) return {false, 0, 0};
  if (found != jobs_.end() && found->second.version != version) {
    return {false, found->second.term, found->second.version};
  }
  schedule_.Trace([&] {
    return "store: term " + std::to_string(term) + " " +
           (record ? "writes " + record->ShortDebugString() : "removes " + job);
  });
  if (!record) {
    jobs_.erase(job);
    ++removals_[job];
    return {true, 0, 0};
  }
  jobs_[job] = {*record, term, ++last_version_};
  if (record->has_finished() || record->has_ended_unix_time_us()) {
    ++removals_[job];
    return {true, term, last_version_};
  }
  for (int rank = 0; rank < record->members_size(); ++rank) {
    memberships_[{job, record->run(), record->epoch(), rank, record->members(rank).incarnation()}] =
        removals_[job];
  }
  return {true, term, last_version_};
}

void Store::ShowDeath(int host) {
  if (lease_.holder == host) lease_.holder_is_gone = true;
}

std::optional<int> Store::Find(const std::string& job, const v1::Joined& joined,
                               uint64_t incarnation) const {
  const auto found =
      memberships_.find({job, joined.run(), joined.epoch(), joined.rank(), incarnation});
  return found == memberships_.end() ? std::nullopt : std::optional(found->second);
}

bool Store::HasOnlyPostMortems(size_t most) const {
  size_t count = 0;
  for (const auto& [name, entry] : jobs_) {
    if (entry.term < lease_.term) continue;
    if (entry.record.has_finished() || !entry.record.has_ended_unix_time_us()) return false;
    ++count;
  }
  return count <= most;
}

Store::Fate Store::DrawFate(int host) {
  if (schedule_.now() < cut_off_[host]) return {std::nullopt, false, schedule_.Millis(1, 2000)};
  const int most = flaky_ && schedule_.OneIn(12) ? 700 : 10;
  const Time lands = schedule_.Millis(0, most);
  const Time ends = lands + schedule_.Millis(0, most);
  if (!flaky_ || !schedule_.OneIn(12)) return {lands, true, ends};
  if (schedule_.OneIn(2)) return {std::nullopt, false, ends};
  schedule_.Count("store: call took effect unanswered");
  return {lands, false, ends};
}

}  // namespace gradcoord::sim
