#include "gradcoord/server/record_writer.h"

#include <utility>

#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

// Each conflict is a late write of this leader or of the last, and they have few in flight.
constexpr int kConflicts = 4;

// The record has changed, or has been damaged, since it was read or written.
bool MayPassOnReading(const absl::Status& status) {
  return absl::IsAborted(status) || absl::IsDataLoss(status);
}

}  // namespace

absl::Status RecordWriter::Take(const std::string& job) {
  return has_all() || taken_.contains(job) ? absl::OkStatus() : Take(job, store_.ReadJob(job));
}

absl::Status RecordWriter::TakeNext() {
  if (pending_.empty() && !listed_all_) return ListMore();
  if (pending_.empty()) pending_.swap(failed_);
  if (pending_.empty()) return absl::OkStatus();
  Listed next = std::move(pending_.front());
  pending_.pop_front();
  absl::Status status;
  if (const StoredJob* job = std::get_if<StoredJob>(&next)) {
    if (!taken_.contains(job->job)) status = Take(job->job, *job);
  } else {
    status = SetAside(std::get<DamagedRecord>(next));
    // It was set aside for its workers, or mended by an earlier leader. Only a listing can tell.
    if (absl::IsAborted(status)) {
      position_.clear();
      listed_all_ = false;
      return absl::OkStatus();
    }
  }
  if (!status.ok()) failed_.push_back(std::move(next));
  return status;
}

absl::Status RecordWriter::ListMore() {
  // After a failure it starts again, since a position may expire.
  if (position_.empty()) failed_.clear();
  absl::StatusOr<JobPage> page = store_.ListJobs(std::exchange(position_, ""));
  if (!page.ok()) return page.status();
  for (StoredJob& job : page->jobs) pending_.emplace_back(std::move(job));
  for (DamagedRecord& record : page->damaged) pending_.emplace_back(std::move(record));
  listed_ += pending_.size();
  position_ = std::move(page->next);
  listed_all_ = position_.empty();
  return absl::OkStatus();
}

// `found` may be out of date.
absl::Status RecordWriter::Take(const std::string& job, absl::StatusOr<StoredJob> found) {
  absl::StatusOr<StoredJob> fenced = Fence(job, std::move(found));
  for (int conflicts = 0; conflicts < kConflicts && MayPassOnReading(fenced.status());
       ++conflicts) {
    fenced = Fence(job, store_.ReadJob(job));
  }
  if (!fenced.ok()) return fenced.status();
  if (!fenced->version.empty()) versions_[job] = fenced->version;
  taken_.insert(job);
  findings_.jobs.push_back(*std::move(fenced));
  return absl::OkStatus();
}

// Returns the job as it is then stored.
absl::StatusOr<StoredJob> RecordWriter::Fence(const std::string& job,
                                              absl::StatusOr<StoredJob> found) {
  DamagedRecord damage = {store_.KeyOf(job), std::string{found.status().message()}};
  if (!absl::IsDataLoss(found.status())) {
    if (!found.ok() || found->version.empty()) return found;
    if (absl::Status status = CheckTerm(*found); !status.ok()) return status;
    const std::optional<std::string> problem = check_ ? check_(*found) : std::nullopt;
    if (!problem) {
      if (absl::Status status = CheckLease(); !status.ok()) return status;
      found->term = term_;
      const absl::StatusOr<StoreVersion> version = store_.SwapJob(*found);
      if (!version.ok()) return version.status();
      found->version = *version;
      return found;
    }
    damage.problem = "the record of job " + Quote(job) + " is corrupt: " + *problem;
    damage.version = found->version;
  }
  if (absl::Status status = SetAside(std::move(damage)); !status.ok()) return status;
  return StoredJob{.job = job};
}

absl::Status RecordWriter::SetAside(DamagedRecord record) {
  if (absl::Status status = CheckLease(); !status.ok()) return status;
  const absl::StatusOr<std::string> place = store_.SetAside(record);
  if (!place.ok()) {
    return {place.status().code(), record.problem + ", and it cannot be set aside: " +
                                       std::string{place.status().message()}};
  }
  record.problem += ". It is kept as " + *place;
  findings_.set_aside.push_back(std::move(record));
  return absl::OkStatus();
}

absl::Status RecordWriter::Write(const std::string& job, const std::optional<std::string>& record) {
  absl::Status status = TryWrite(job, record);
  for (int conflicts = 0; conflicts < kConflicts && MayPassOnReading(status); ++conflicts) {
    status = TryWrite(job, record);
  }
  // A new record has no version to be fenced by. It counts only if no rival can have listed yet.
  return status.ok() ? CheckLease() : status;
}

absl::Status RecordWriter::TryWrite(const std::string& job,
                                    const std::optional<std::string>& record) {
  StoreVersion version;
  if (auto known = versions_.extract(job)) {
    version = std::move(known.mapped());
  } else {
    const absl::StatusOr<StoredJob> stored = store_.ReadJob(job);
    absl::Status status = stored.ok() ? CheckTerm(*stored) : stored.status();
    // This leader has the job in memory, so damage to its record costs nothing.
    if (absl::IsDataLoss(status)) {
      status = SetAside({store_.KeyOf(job), std::string{status.message()}});
    }
    if (!status.ok()) return status;
    if (stored.ok()) version = stored->version;
  }
  if (absl::Status status = CheckLease(); !status.ok()) return status;
  if (!record) return version.empty() ? absl::OkStatus() : store_.RemoveJob(job, version);
  const absl::StatusOr<StoreVersion> written = store_.SwapJob({job, term_, *record, version});
  if (written.ok()) versions_[job] = *written;
  return written.status();
}

absl::Status RecordWriter::CheckTerm(const StoredJob& job) {
  if (job.term <= term_) return absl::OkStatus();
  elector_.Outranked(job.term);
  return absl::FailedPreconditionError("a later leader has taken over job " + Quote(job.job));
}

absl::Status RecordWriter::CheckLease() const {
  if (elector_.Holds(term_)) return absl::OkStatus();
  return absl::FailedPreconditionError("this coordinator's lease on " + store_.Name() +
                                       " has run out");
}

}  // namespace gradcoord::server
