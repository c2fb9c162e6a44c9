#include "metrics/view.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/ascii.h"

namespace gradcoord::observe {
namespace {

JobView ViewOf(const v1::JobStatus& status, const std::shared_ptr<const JobLog>& log) {
  JobView job{&status, log, log->tally()};
  for (const v1::GroupStatus& group : status.groups()) {
    if (group.name().empty()) job.whole_job = &group;
    if (!group.has_open_round()) continue;
    const v1::GroupStatus::OpenRound& round = group.open_round();
    if (job.longest_wait == nullptr || round.age_ms() > job.longest_wait->open_round().age_ms()) {
      job.longest_wait = &group;
    }
    job.awaited.insert(job.awaited.end(), round.missing_ranks().begin(),
                       round.missing_ranks().end());
  }
  std::ranges::sort(job.awaited);
  job.awaited.erase(std::unique(job.awaited.begin(), job.awaited.end()), job.awaited.end());
  return job;
}

std::string Word(std::string_view name) {
  constexpr std::string_view kPrefix = "STATE_";
  return absl::AsciiStrToLower(std::string{name.substr(std::min(name.size(), kPrefix.size()))});
}

}  // namespace

Time JobView::wait() const {
  return std::chrono::milliseconds(longest_wait ? longest_wait->open_round().age_ms() : 0);
}

View::View(const CoordinatorLog& source, const v1::StatusReply& snapshot, JobFilter filter,
           WallTime time)
    : log(source),
      status(snapshot),
      may_see(std::move(filter)),
      now(time),
      totals(source.totals()) {
  std::map<std::string_view, const v1::JobStatus*> statuses;
  for (const v1::JobStatus& job : status.jobs()) statuses.emplace(job.name(), &job);
  // A job that only one of the two knows has just started or just ended.
  for (const std::shared_ptr<const JobLog>& job : log.jobs()) {
    const auto found = statuses.find(job->name());
    if (found != statuses.end() && (sees_all() || may_see(job->name()))) {
      jobs.push_back(ViewOf(*found->second, job));
    }
  }
}

std::vector<Incident> View::PastIncidents() const {
  std::vector<Incident> incidents = log.incidents();
  std::erase_if(incidents, [&](const Incident& incident) {
    return !sees_all() && !may_see(incident.words->job);
  });
  return incidents;
}

std::string StateWord(v1::JobStatus::State state) { return Word(v1::JobStatus::State_Name(state)); }

std::string StateWord(v1::MemberStatus::State state) {
  return Word(v1::MemberStatus::State_Name(state));
}

}  // namespace gradcoord::observe
