#include "metrics/job_log.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/v1/round.pb.h"

namespace gradcoord::observe {
namespace {

using Kind = server::Event::Kind;

constexpr std::string_view kNonfinite = "Non-finite step";
// Of one title and job, so that a worker which is refused again and again hides no other error.
constexpr int kAlikeIncidents = 4;

// From a round on one machine to the default stall timeout.
std::vector<double> RoundBuckets() {
  return {0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 60, 600};
}

std::string NonfiniteMessage(const v1::StepResult& step, std::optional<int64_t> number) {
  std::string message = number ? "Step " + std::to_string(*number) : "A step of a group";
  if (step.finite()) return message + " had a loss of " + FormatNumber(step.loss()) + ".";
  message += " had a NaN or an infinity in its gradients";
  const auto& ranks = step.nonfinite_ranks();
  if (!ranks.empty()) {
    message += " on " + FormatRanks({ranks.data(), static_cast<size_t>(ranks.size())});
  }
  if (!step.nonfinite_partition().empty()) {
    message += ", first in partition " + Quote(step.nonfinite_partition());
  }
  return message + ". No gradient was written.";
}

}  // namespace

void Count(ErrorKind kind, KindCounts& counts) {
  const size_t index = static_cast<size_t>(kind) - 1;
  if (index < counts.size()) ++counts[index];
}

Incident IncidentOf(const server::Event& event, WallTime now) {
  const ErrorKind kind = event.error->kind;
  const bool warning = event.kind == Kind::kWarning;
  std::string_view title = ErrorKindName(kind);
  if (warning) title = kind == ErrorKind::kReplica ? "Replicas differ" : "Long wait";
  return {
      .at = now,
      .title = title,
      // An elastic job meets the last two in its ordinary life.
      .warning = warning || kind == ErrorKind::kMembershipChanged || kind == ErrorKind::kFinished,
      .words = std::make_shared<Incident::Words>(
          Incident::Words{event.job.substr(0, limits::kNameBytes + 1),
                          Printable(event.error->message, limits::kErrorBytes)})};
}

void Remember(Incident incident, size_t capacity, std::vector<Incident>& incidents) {
  const auto alike = [&](const Incident& old) {
    return old.title == incident.title && old.words->job == incident.words->job;
  };
  // Loss scaling makes non-finite steps routine, so they share a line.
  const auto same = std::ranges::find_if(incidents, [&](const Incident& old) {
    return alike(old) && (old.title == kNonfinite || old.words->message == incident.words->message);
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

JobLog::JobLog(std::string name, WallTime now)
    : name_(std::move(name)),
      durations_(RoundBuckets()),
      waits_(RoundBuckets()),
      tally_{.started = now, .last_round = now} {}

void JobLog::Record(const server::Event& event, WallTime now) {
  const std::lock_guard lock(mutex_);
  if (event.kind == Kind::kRoundEnded) {
    RecordRound(event, now);
  } else if (event.kind == Kind::kEpochFormed) {
    ++tally_.epochs;
    tally_.last_round = now;
  } else if (event.error) {
    if (event.kind == Kind::kRefusal) Count(event.error->kind, tally_.refusals);
    if (event.error->kind == ErrorKind::kReplica) ++tally_.drift;
    Remember(IncidentOf(event, now), kIncidents, incidents_);
  }
}

void JobLog::RecordRound(const server::Event& event, WallTime now) {
  const std::string_view call = event.call;
  auto counted = tally_.rounds.find(call);
  if (counted == tally_.rounds.end()) counted = tally_.rounds.emplace(call, 0).first;
  ++counted->second;
  tally_.last_round = now;
  durations_.Observe(Seconds(event.duration));
  waits_.Observe(Seconds(event.wait));
  // A script may measure any gradients at any time, so that is not a step of its training.
  if (event.step != nullptr && call != "measure") RecordStep(event, now);
}

void JobLog::RecordStep(const server::Event& event, WallTime now) {
  const v1::StepResult& step = *event.step;
  const bool finite = step.finite() && (!event.has_loss || std::isfinite(step.loss()));
  ++tally_.steps;
  if (step.clipped()) ++tally_.clipped_steps;

  std::optional<int64_t> number = event.step_number;
  // Groups have norms of their own, which would not make one curve.
  if (event.whole_job) {
    const int64_t last = tally_.step ? tally_.step->number : 0;
    if (!number) number = last + (last < std::numeric_limits<int64_t>::max() ? 1 : 0);
    const double loss = step.loss();
    tally_.step = LastStep{*number,
                           step.norm(),
                           step.coefficient(),
                           event.has_loss ? std::optional(loss) : std::nullopt,
                           step.weight(),
                           finite};
    history_.Add(*number, event.epoch, event.has_loss ? &loss : nullptr, step.norm());
  }

  if (finite) return;
  ++tally_.nonfinite_steps;
  auto words =
      std::make_shared<Incident::Words>(Incident::Words{name_, NonfiniteMessage(step, number)});
  Remember({.at = now, .title = kNonfinite, .warning = true, .words = std::move(words)}, kIncidents,
           incidents_);
}

Tally JobLog::tally() const {
  const std::lock_guard lock(mutex_);
  return tally_;
}

History JobLog::history() const {
  const std::lock_guard lock(mutex_);
  return history_;
}

std::vector<Incident> JobLog::incidents() const {
  const std::lock_guard lock(mutex_);
  return incidents_;
}

}  // namespace gradcoord::observe
