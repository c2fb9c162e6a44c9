#include "gradcoord/observe/job_log.h"

#include <algorithm>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/observe/job_status.h"
#include "gradcoord/v1/round.pb.h"

namespace gradcoord::observe {
namespace {

using Kind = server::Event::Kind;

constexpr std::string_view kNonfinite = "Non-finite step";
constexpr size_t kIncidents = 16;
// Of one title and job, so that a worker which is refused again and again hides no other error.
constexpr int kAlikeIncidents = 4;

// From a round on one machine to the default stall timeout.
std::shared_ptr<prometheus::Histogram> RoundHistogram() {
  return std::make_shared<prometheus::Histogram>(std::vector<double>{
      0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 60, 600});
}

std::string NonfiniteInGroup(const v1::Origin& origin) {
  const bool is_known = origin.place() != v1::Origin::PLACE_UNSPECIFIED;
  std::string message = "A step of a group was not finite: NaN or infinity ";
  message += (is_known ? "first appeared on " : "is on ") + FormatRanks(Span(origin.ranks()));
  if (origin.has_microbatch()) message += ", in microbatch " + std::to_string(origin.microbatch());
  if (!origin.parameter().empty()) message += ", in the gradient of " + Quote(origin.parameter());
  return message + ".";
}

void RecordStep(const server::Event& event, WallTime now, JobLog& log, History& history) {
  const v1::StepResult& step = *event.step;
  if (!step.vetoed_by().empty()) return;  // It measured nothing, and nothing is wrong.
  ++log.steps;
  if (step.clipped()) ++log.clipped_steps;
  if (step.has_origin()) ++log.nonfinite_steps;
  // Groups have norms of their own, which would not make one curve.
  if (event.whole_job) {
    const std::optional<double> loss = event.has_loss ? std::optional(step.loss()) : std::nullopt;
    log.step = {event.step_number.value_or(0), step.norm(), step.coefficient(), loss,
                step.weight()};
    history.Add(log.step->number, event.epoch, loss, step.norm());
  } else if (step.has_origin()) {  // The job's own history has only the steps of all ranks.
    Remember({now, kNonfinite, /*warning=*/true, event.job, NonfiniteInGroup(step.origin())},
             kIncidents, log.incidents);
  }
}

}  // namespace

Incident IncidentOf(const server::Event& event, WallTime now) {
  const ErrorKind kind = event.error->kind;
  const bool warning = event.kind == Kind::kWarning;
  std::string_view title = ErrorKindName(kind);
  if (warning) title = kind == ErrorKind::kReplica ? "Replicas differ" : "Hang";
  if (warning && kind == ErrorKind::kBalance) title = "Gradients out of balance";
  // An elastic job meets these in its ordinary life.
  const bool routine = kind == ErrorKind::kMembershipChanged || kind == ErrorKind::kFinished;
  return {now, title, warning || routine, event.job.substr(0, limits::kNameBytes + 1),
          Printable(event.error->message, limits::kErrorBytes)};
}

void Remember(Incident incident, size_t capacity, std::vector<Incident>& incidents) {
  const auto alike = [&](const Incident& old) {
    return old.title == incident.title && old.job == incident.job;
  };
  // Loss scaling makes non-finite steps routine, so they share a line.
  const auto same = std::ranges::find_if(incidents, [&](const Incident& old) {
    return alike(old) && (old.title == kNonfinite || old.message == incident.message);
  });
  if (same != incidents.end()) {
    incident.times += same->times;
    incidents.erase(same);
  } else if (std::ranges::count_if(incidents, alike) == kAlikeIncidents) {
    incidents.erase(std::ranges::find_if(incidents, alike));
  } else if (incidents.size() == capacity) {
    incidents.erase(incidents.begin());
  }
  incidents.push_back(std::move(incident));
}

JobLog::JobLog(WallTime now)
    : started(now), last_round(now), durations(RoundHistogram()), waits(RoundHistogram()) {}

void JobLog::Record(const server::Event& event, WallTime now, History& history) {
  if (event.kind == Kind::kRoundEnded) {
    const std::string call = event.call;
    ++rounds[call];
    last_round = now;
    durations->Observe(Seconds(event.duration));
    waits->Observe(Seconds(event.wait));
    // A script may measure any gradients at any time, so that is not a step of its training.
    if (event.step != nullptr && call != "measure") RecordStep(event, now, *this, history);
  } else if (event.kind == Kind::kEpochFormed) {
    ++epochs;
    last_round = now;
  } else if (event.error) {
    if (event.kind == Kind::kRefusal) ++refusals[event.error->kind];
    // A job that was at rest is not idle from the moment that it has to form again.
    if (event.kind == Kind::kRefusal && event.epoch != 0) last_round = now;
    if (event.error->kind == ErrorKind::kReplica) ++drift;
    Remember(IncidentOf(event, now), kIncidents, incidents);
  }
}

}  // namespace gradcoord::observe
