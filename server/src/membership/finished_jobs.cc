#include "membership/finished_jobs.h"

#include <algorithm>
#include <vector>

#include "gradcoord/core/text.h"
#include "membership/past.h"
#include "membership/refusals.h"

namespace gradcoord::server {
namespace {

constexpr size_t kMostKept = 1024;  // Of runs, and of names.

}  // namespace

void FinishedJobs::Add(const v1::JobRecord& record, Time finished_at, Time last_used) {
  runs_.push_back({record.job(), record.run(), record.epoch(), record.finished()});
  if (runs_.size() > kMostKept) runs_.pop_front();
  Name& name = names_[record.job()];
  name.finished_at = finished_at;
  name.last_used = last_used;
}

std::optional<Time> FinishedJobs::FinishedAt(const std::string& job) const {
  const auto found = names_.find(job);
  return found == names_.end() ? std::nullopt : std::optional(found->second.finished_at);
}

std::optional<Error> FinishedJobs::MissedTheEnd(const v1::Join& join) const {
  const bool has_waited = join.run() == 0 && context_.leadership &&
                          join.leadership().store() == context_.leadership->store();
  for (const Run& run : runs_) {
    if (run.job != join.job()) continue;
    const bool was_in_it = join.run() != 0 && join.run() == run.run;
    if (was_in_it || (has_waited && join.leadership().term() < run.finished.term()) ||
        std::ranges::count(run.finished.spares(), join.incarnation()) > 0) {
      return JobFinished(join, run.epoch);
    }
  }
  return std::nullopt;
}

std::optional<Error> FinishedJobs::OnJoin(const v1::Join& join, Time now) {
  const auto found = names_.find(join.job());
  if (found == names_.end()) return std::nullopt;
  Name& name = found->second;
  if (name.removal) {
    const std::optional<Error>& failure = name.removal->failure();
    return Error{ErrorKind::kUnavailable, "the record of an earlier job " + Quote(join.job()) +
                                              " is being removed" +
                                              (failure ? ": " + failure->message : "")};
  }
  name.last_used = now;
  // One that has met a leader was let in once, perhaps by one that knew better when the end was.
  const bool is_new = join.epoch() == 0 && !join.has_leadership();
  if (!JobSize(join).elastic || !join.without_checkpoint() || !is_new ||
      !IsLatecomer(BirthOf(join, now), name.finished_at)) {
    return std::nullopt;
  }
  return NoFreshStart(join.job(), v1::JobRecord::FRESH_START_LATECOMERS, context_.config);
}

void FinishedJobs::OnStored(const std::string& job, const std::optional<Error>& failure, Time now) {
  const auto found = names_.find(job);
  if (found == names_.end() || !found->second.removal) return;
  found->second.removal->OnStored(failure, now);
  if (found->second.removal->stored()) names_.erase(found);
}

void FinishedJobs::Tick(Time now, const std::function<bool(const std::string&)>& has_job) {
  if (!context_.has_lease) return;
  Time expired = now - context_.config.abandon_timeout;
  if (names_.size() > kMostKept) {
    std::vector<Time> uses;
    uses.reserve(names_.size());
    for (const auto& [job, name] : names_) uses.push_back(name.last_used);
    const auto newest_to_go = uses.end() - kMostKept - 1;
    std::ranges::nth_element(uses, newest_to_go);
    expired = std::max(expired, *newest_to_go);
  }
  for (auto next = names_.begin(); next != names_.end();) {
    const auto entry = next++;
    auto& [job, name] = *entry;
    if (!name.removal) {
      if (name.last_used > expired || has_job(job)) continue;
      name.removal.emplace(job, context_).Remove();
    }
    name.removal->WriteIfDue(now);
    if (name.removal->stored()) names_.erase(entry);
  }
}

}  // namespace gradcoord::server
