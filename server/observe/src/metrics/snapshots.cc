#include "metrics/snapshots.h"

#include <algorithm>

namespace gradcoord::observe {
namespace {

// However many are watching, they take about one part in this many of the coordinator's time.
constexpr int kShare = 20;
constexpr std::chrono::seconds kLongestUse(2);

}  // namespace

absl::StatusOr<std::shared_ptr<const v1::StatusReply>> Snapshots::Get() {
  using Clock = std::chrono::steady_clock;
  const std::lock_guard lock(mutex_);
  const Clock::time_point start = Clock::now();
  if (last_ != nullptr && start < expiry_) return last_;

  absl::StatusOr<v1::StatusReply> reply = source_({});
  if (!reply.ok()) return reply.status();
  for (v1::JobStatus& job : *reply->mutable_jobs()) {
    // Groups are the first to be left out, and with them the sign of a stall.
    if (!job.truncated() || reply->jobs_size() == 1) continue;
    v1::StatusRequest request;
    request.set_job(job.name());
    absl::StatusOr<v1::StatusReply> alone = source_(request);
    if (alone.ok() && alone->jobs_size() == 1) job.Swap(alone->mutable_jobs(0));
  }
  const Clock::time_point end = Clock::now();
  expiry_ = end + std::min<Clock::duration>((end - start) * kShare, kLongestUse);
  last_ = std::make_shared<const v1::StatusReply>(*std::move(reply));
  return last_;
}

}  // namespace gradcoord::observe
