#include "gradcoord/server/record_writer.h"

#include <utility>

#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

// Each conflict is a late write of this leader or of the last, and they have few in flight.
constexpr int kConflicts = 4;

}  // namespace

absl::StatusOr<std::vector<StoredJob>> RecordWriter::TakeOver() {
  absl::StatusOr<std::vector<StoredJob>> jobs = store_.ListJobs();
  if (!jobs.ok()) return jobs;
  for (StoredJob& job : *jobs) {
    if (absl::Status status = Fence(job); !status.ok()) return status;
  }
  std::erase_if(*jobs, [](const StoredJob& job) { return job.version.empty(); });
  return jobs;
}

// Leaves `job` as it is then stored: with no version if it has been removed meanwhile.
absl::Status RecordWriter::Fence(StoredJob& job) {
  for (int conflicts = 0; !job.version.empty(); ++conflicts) {
    if (absl::Status status = CheckTerm(job); !status.ok()) return status;
    if (versions_.contains(job.job) && versions_[job.job] == job.version) break;
    if (absl::Status status = CheckLease(); !status.ok()) return status;
    job.term = term_;
    const absl::StatusOr<StoreVersion> version = store_.SwapJob(job);
    if (version.ok()) {
      job.version = *version;
      versions_[job.job] = *version;
      break;
    }
    if (!absl::IsAborted(version.status()) || conflicts == kConflicts) return version.status();
    absl::StatusOr<StoredJob> newer = store_.ReadJob(job.job);
    if (!newer.ok()) return newer.status();
    job = *std::move(newer);
  }
  return absl::OkStatus();
}

absl::Status RecordWriter::Write(const std::string& job, const std::optional<std::string>& record) {
  absl::Status status = TryWrite(job, record);
  for (int conflicts = 0; conflicts < kConflicts && absl::IsAborted(status); ++conflicts) {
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
    if (!stored.ok()) return stored.status();
    if (absl::Status status = CheckTerm(*stored); !status.ok()) return status;
    version = stored->version;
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
