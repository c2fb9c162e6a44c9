#include "metrics/view.h"

#include <utility>

namespace gradcoord::observe {

View::View(const Monitor& monitor, const v1::StatusReply& snapshot, const JobFilter& filter)
    : status(snapshot), sees_all(!filter), now(monitor.now()), log(monitor.coordinator()) {
  const auto hidden = [&](const std::string& job) { return !sees_all && !filter(job); };
  for (std::vector<Incident>* incidents : {&log.of_ended_jobs, &log.of_no_job}) {
    std::erase_if(*incidents, [&](const Incident& incident) { return hidden(incident.job); });
  }
  for (const v1::JobStatus& job : status.jobs()) {
    if (hidden(job.name())) continue;
    // One that has ended since the snapshot has no log.
    if (auto job_log = monitor.job(job.name())) jobs.push_back({monitor, job, *std::move(job_log)});
  }
}

}  // namespace gradcoord::observe
