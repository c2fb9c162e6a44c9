#include "history/ended_jobs.h"

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "gradcoord/core/text.h"
#include "history/past.h"
#include "membership/refusals.h"

namespace gradcoord::server {
namespace {

constexpr size_t kMostKept = 1024;  // Of runs, and of names that are finished.
constexpr Time kPostMortemLife = std::chrono::days(7);

}  // namespace

void EndedJobs::Add(v1::JobRecord record, Time finished_at, Time ended_at) {
  if (record.has_finished())
    runs_.push_back({record.job(), record.run(), record.epoch(), record.finished()});
  if (runs_.size() > kMostKept) runs_.pop_front();
  Name& name = names_[record.job()];
  name.serial = ++added_;
  name.finished_at = finished_at;
  name.last_used = name.ended_at = ended_at;
  record.clear_members();
  record.clear_places();
  record.clear_holders();
  record.clear_drained();
  record.clear_drained_hosts();
  // One that its store had no room for still expires. A copy has none of the cleared lists' room.
  if (!record.has_finished()) record.mutable_history();
  name.record = v1::JobRecord(record);
}

std::optional<Time> EndedJobs::FinishedAt(const std::string& job) const {
  const auto found = names_.find(job);
  const bool is_finished = found != names_.end() && found->second.record.has_finished();
  return is_finished ? std::optional(found->second.finished_at) : std::nullopt;
}

std::optional<Error> EndedJobs::MissedTheEnd(const v1::Join& join) const {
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

std::optional<Error> EndedJobs::OnJoin(const v1::Join& join, Time now) {
  const auto found = names_.find(join.job());
  if (found == names_.end()) return std::nullopt;
  Name& name = found->second;
  if (name.change) {
    const std::optional<Error>& failure = name.change->failure();
    return Error{ErrorKind::kUnavailable, "the record of an earlier job " + Quote(join.job()) +
                                              " is being removed" +
                                              (failure ? ": " + failure->message : "")};
  }
  if (!name.record.has_finished()) return std::nullopt;
  name.last_used = now;
  // One that has met a leader was let in once, perhaps by one that knew better when the end was.
  const bool is_new = join.epoch() == 0 && !join.has_leadership();
  if (!JobSize(join).elastic || !join.without_checkpoint() || !is_new ||
      !IsLatecomer(BirthOf(join, now), name.finished_at)) {
    return std::nullopt;
  }
  return NoFreshStart(join.job(), v1::JobRecord::FRESH_START_LATECOMERS, context_.config);
}

void EndedJobs::OnStored(const std::string& job, const std::optional<Error>& failure, Time now) {
  const auto found = names_.find(job);
  if (found == names_.end() || !found->second.change) return;
  Name& name = found->second;
  name.change->OnStored(failure, now);
  if (!name.change->stored()) return;
  name.change.reset();
  if (!name.record.has_finished() && !name.record.has_history()) names_.erase(found);
}

void EndedJobs::Tick(Time now, const std::function<bool(const std::string&)>& has_job) {
  if (!context_.has_lease) return;
  const Moment unused = std::max(Moment(now - context_.config.abandon_timeout, added_),
                                 Cutoff(&v1::JobRecord::has_finished, &Name::last_used, kMostKept));
  const Moment old =
      std::max(Moment(now - kPostMortemLife, added_),
               Cutoff(&v1::JobRecord::has_history, &Name::ended_at, context_.config.keep_ended));
  for (auto next = names_.begin(); next != names_.end();) {
    const auto entry = next++;
    auto& [job, name] = *entry;
    v1::JobRecord& record = name.record;
    if (!name.change) {
      const bool frees = record.has_finished() && Moment(name.last_used, name.serial) <= unused;
      const bool forgets = record.has_history() && Moment(name.ended_at, name.serial) <= old;
      if (!(frees || forgets) || has_job(job)) continue;
      if (frees) record.clear_finished();
      if (forgets) record.clear_history();
      if (record.has_finished()) continue;
      name.change.emplace(job, context_, &record.history());
      name.change->Load(record);
      record.has_history() ? name.change->End(name.ended_at) : name.change->Remove();
    }
    name.change->WriteIfDue(now);
    if (!name.change->stored()) continue;
    name.change.reset();
    if (!record.has_history()) names_.erase(entry);
  }
}

void EndedJobs::Report(const std::function<bool(const std::string&)>& wanted, Time now,
                       size_t& room,
                       google::protobuf::RepeatedPtrField<v1::JobStatus>& jobs) const {
  std::vector<const Name*> newest;
  for (const auto& [job, name] : names_) {
    if (name.record.has_history() && wanted(job)) newest.push_back(&name);
  }
  std::ranges::stable_sort(newest, std::greater(), &Name::ended_at);
  for (const Name* name : newest) {
    if (room == 0) return;
    const v1::JobRecord& record = name->record;
    const auto& epochs = record.history().epochs();
    v1::JobStatus& status = *jobs.Add();
    status.set_name(record.job());
    status.set_state(v1::JobStatus::STATE_ENDED);
    status.set_epoch(record.epoch());
    status.set_world_size(epochs.empty() ? 0 : epochs.rbegin()->world_size());
    status.set_min_workers(record.min_workers());
    status.set_max_workers(record.max_workers());
    *status.mutable_history() = record.history();
    status.set_ended_ms_ago((now - name->ended_at).count() / 1000);
    room -= std::min(room, status.ByteSizeLong());
  }
}

EndedJobs::Moment EndedJobs::Cutoff(bool (v1::JobRecord::*counted)() const, Time Name::*time,
                                    size_t most) const {
  if (names_.size() <= most) return {Time::min(), 0};
  std::vector<Moment> times;
  for (const auto& [job, name] : names_) {
    if ((name.record.*counted)()) times.emplace_back(name.*time, name.serial);
  }
  if (times.size() <= most) return {Time::min(), 0};
  const auto newest_to_go = times.end() - static_cast<ptrdiff_t>(most) - 1;
  std::ranges::nth_element(times, newest_to_go);
  return *newest_to_go;
}

}  // namespace gradcoord::server
