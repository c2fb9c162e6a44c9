#include "membership/refusals.h"

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "membership/worker.h"

namespace gradcoord::server {

using std::to_string;

Error NotAMember(const v1::Join& join, const CoordinatorContext& context) {
  const auto damage = context.damaged.find(join.job());
  const std::string why = damage == context.damaged.end()
                              ? "it was out of reach for too long, or the coordinator was restarted"
                              : "the coordinator that took over could not use the job's record: " +
                                    Printable(damage->second, limits::kReasonBytes);
  return {ErrorKind::kMembershipChanged,
          Claimant(join) + " is no longer in epoch " + to_string(join.epoch()) + " of job " +
              Quote(join.job()) + ": " + why + ". Call rejoin.",
          RanksOf(join)};
}

Error JobFinished(const v1::Join& join, uint64_t last_epoch) {
  Error error = {ErrorKind::kFinished,
                 "job " + Quote(join.job()) + " has finished, and needs no more workers"};
  if (join.epoch() == last_epoch && join.rank() >= 0 && join.rank() < join.max_workers()) {
    error.ranks = {join.rank()};
  }
  return error;
}

Error StillEnding(const std::string& job) {
  return {ErrorKind::kUnavailable, "an earlier job " + Quote(job) + " is still ending"};
}

std::optional<Error> NoFreshStart(const std::string& job, v1::JobRecord::FreshStart verdict,
                                  const Config& config) {
  if (verdict == v1::JobRecord::FRESH_START_LATECOMERS) {
    return Error{ErrorKind::kFinished,
                 "job " + Quote(job) +
                     " has finished, and with no checkpoint this worker would train it again from "
                     "the start. For a new run, give another name in GRADCOORD_JOB, `job` or "
                     "--rdzv-id. This one is free once no worker has used it for " +
                     FormatDuration(config.abandon_timeout) + "."};
  }
  if (verdict != v1::JobRecord::FRESH_START_MEMBERS_MISSING) return std::nullopt;
  return Error{ErrorKind::kJoin,
               "job " + Quote(job) +
                   " is not started afresh: its coordinator lost its record, and none of its "
                   "members has come back, so they may have finished it or still hold its state. "
                   "If they are dead, start the workers again. A coordinator with a store, such as "
                   "--state-dir, keeps its jobs."};
}

std::string Claimant(const v1::Join& join) {
  return (JobSize(join).elastic ? "a worker" : "rank " + to_string(join.rank())) + " (" +
         Process{join.host(), join.pid()}.ToString() + ")";
}

std::vector<int> RanksOf(const v1::Join& join) {
  return JobSize(join).elastic ? std::vector<int>() : std::vector{join.rank()};
}

}  // namespace gradcoord::server
