#include "metrics/view.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace gradcoord::observe {

using Member = v1::MemberStatus;

bool Reports(const Member& member) {
  return member.phase() != v1::PHASE_UNSPECIFIED && member.state() != Member::STATE_LEFT &&
         member.state() != Member::STATE_LOST;
}

bool IsBusy(const Member& member) {
  return Reports(member) && member.phase() >= v1::PHASE_EVALUATION;
}

Time WorkOf(const Member& member) {
  return Time(std::reduce(member.work_us().begin(), member.work_us().end()));
}

Time WorkOf(const Member& member, v1::Phase phase) {
  return Time(phase < member.work_us_size() ? member.work_us(phase) : 0);
}

Paces PacesOf(const v1::JobStatus& job) {
  std::vector<std::pair<Time, int>> timed;
  const Member* straggler = nullptr;
  for (int i = 0; i < job.members_size(); ++i) {
    const Member& member = job.members(i);
    if (member.work_us().empty()) continue;
    timed.emplace_back(WorkOf(member), i);
    if (job.has_straggler() && job.straggler().rank() == member.rank()) straggler = &member;
  }
  if (timed.empty()) return {};
  const auto middle = timed.begin() + (std::ssize(timed) - 1) / 2;
  std::ranges::nth_element(timed, middle);
  return {&job.members(middle->second),
          straggler != nullptr ? straggler : &job.members(std::ranges::max(timed).second)};
}

Time JobView::Idle(WallTime now) const {
  if (status.has_hold_up() || status.state() == v1::JobStatus::STATE_FAILED) return {};
  // Setting a Stepper up is such a round too, so a job that is stuck in its first step counts.
  bool trains = log.rounds.contains("finish_step") || log.rounds.contains("clip") ||
                !status.history().steps().empty();
  Time idle = std::chrono::floor<Time>(now - log.last_round);
  for (const Member& member : status.members()) {
    if (!Reports(member)) continue;
    trains = trains || member.has_step() || member.phase() != v1::PHASE_OTHER;
    idle = std::min(idle, Milliseconds(member.phase_ms()));
  }
  const bool is_at_rest = status.state() == v1::JobStatus::STATE_RUNNING && !trains;
  return is_at_rest ? Time::zero() : std::max(idle, Time::zero());
}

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
  for (const v1::JobStatus& job : status.ended()) {
    if (!hidden(job.name())) ended.push_back(&job);
  }
}

}  // namespace gradcoord::observe
