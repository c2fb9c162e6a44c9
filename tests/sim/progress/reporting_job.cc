#include "reporting_job.h"

#include <algorithm>
#include <utility>

#include "gradcoord/core/text.h"
#include "gradcoord/proto/describe.h"
#include "sim/answers.h"

namespace gradcoord::sim {
namespace {

// For heartbeats, a stack, and one pause of a rank.
constexpr Time kSlack = std::chrono::seconds(15);

bool Mentions(const std::string& message, const std::string& fact) {
  return message.find(fact) != std::string::npos;
}

}  // namespace

ReportingJob::ReportingJob(Script script, Site& site, Schedule& schedule)
    : script_(std::move(script)), site_(site), schedule_(schedule) {
  schedule_.Count("job: reports its progress");
  if (script_.slow_rank) schedule_.Count("job: a slow rank");
  for (int rank = 0; rank < script_.plan.world_size; ++rank) Launch(rank);
}

bool ReportingJob::done() const {
  return std::ranges::none_of(workers_, [](const auto& worker) { return worker->running(); });
}

// One that hangs stays until the others have ended.
void ReportingJob::Tick() {
  bool goes_on = false;
  for (const auto& worker : workers_) {
    worker->Tick();
    goes_on = goes_on || (worker->running() && !worker->hangs());
  }
  for (const auto& worker : workers_) {
    if ((!goes_on || is_void_) && worker->running()) worker->Kill(true);
  }
}

std::optional<Incident> ReportingJob::TakeIncident(const ReportingWorker& worker, int step,
                                                   Phase phase) {
  const auto taken = script_.incidents.extract({step, worker.rank(), phase});
  if (taken.empty()) return std::nullopt;
  const Incident incident = taken.mapped();
  schedule_.Trace([&] {
    return worker.Name() + " meets incident " + std::to_string(static_cast<int>(incident));
  });
  if (incident <= Incident::kHang) {
    schedule_.After(schedule_.Millis(70000, 100000), [this] { FreezeAWaiter(); });
  }
  if (incident < Incident::kHang) return incident;
  faults_[worker.formation()] = {incident, worker.rank(), worker.identity().host(), phase,
                                 schedule_.now()};
  gives_up_ = step == script_.last_fault_step;
  if (!gives_up_) Launch(0);
  // The others may hear of it from their engine first.
  if (incident != Incident::kHang && !script_.elastic && schedule_.OneIn(2)) {
    for (const auto& other : workers_) other->BreakEngine();
  }
  return incident;
}

void ReportingJob::OnJoined(const ReportingWorker& worker) {
  const auto last = faults_.find(worker.formation() - 1);
  if (last == faults_.end() || last->second.incident != Incident::kHang) return;
  schedule_.Count("outcome: a pool went on without a rank that hangs");
  if (!site_.struck() && schedule_.now() > last->second.named_at.value_or(Time{}) + kSlack) {
    Violate("went on late after a hang");
  }
}

void ReportingJob::OnEnter(ReportingWorker& worker) {
  last_wait_ = schedule_.now();
  const OpenCollective collective = *worker.collective();
  auto& waiting = collectives_[{worker.formation(), collective.group, collective.number}];
  waiting.push_back(&worker);
  if (waiting.size() < collective.ranks.size()) return;
  for (ReportingWorker* each : waiting) each->Release(worker.formation(), collective);
}

void ReportingJob::OnCall(ReportingWorker& worker) {
  last_wait_ = schedule_.now();
  worker.Disturb(pauses_left_);
}

void ReportingJob::OnStep(int step) {
  committed_ = std::max(committed_, step);
  if (step < script_.steps) return;
  const v1::StatusReply status = site_.Status(script_.plan.name);
  if (status.jobs().empty()) return;
  const v1::JobHistory& history = status.jobs(0).history();
  const v1::Straggler& named = history.straggler();
  if (!history.has_straggler()) {
    // A new coordinator starts to count again.
    if (script_.slow_rank && !site_.struck()) Violate("has a straggler that was not named");
    if (!script_.slow_rank && step == 50) schedule_.Count("outcome: no straggler in a long run");
  } else if (named.rank() != script_.slow_rank ||
             static_cast<Phase>(named.phase()) != script_.slow_phase) {
    Violate("has a wrong straggler: " + named.ShortDebugString());
  } else {
    schedule_.Count("outcome: a straggler was named");
  }
}

void ReportingJob::OnUnconfirmedLeave() {
  schedule_.Count("outcome: an outage outlasted a closing rank");
  is_void_ = true;
}

// A coordinator that is cut off from some ranks, and may not evict them, warns of those.
void ReportingJob::CheckWarning(const ReportingWorker& worker, const StallWarning& warning) {
  if (site_.struck()) return;
  const auto fault = faults_.find(worker.formation());
  if (fault == faults_.end() || warning.ranks != std::vector{fault->second.rank}) {
    return Violate("warns of a rank that is not at fault: " + warning.message);
  }
  if (fault->second.incident != Incident::kHang) return;  // It died, and is soon evicted.
  fault->second.warned = true;
  CheckNamesTheHang(fault->second, warning.message, site_.config().stall_warning);
}

void ReportingJob::CheckError(const ReportingWorker& worker, const Error& error) {
  schedule_.Count(ErrorKindName(error.kind));
  if (is_void_) return;
  const auto violate = [&](const char* what) {
    Violate("gives " + worker.Name() + " " + what + ": " + Describe(error));
  };
  const auto found = faults_.find(worker.formation());
  if (found == faults_.end()) return violate("an error, though no rank is at fault");
  Fault& fault = found->second;
  if (worker.hangs() && error.ranks.empty() && site_.struck()) return;  // It missed its eviction.
  const auto has_left = [&](int rank) { return left_on_symptoms_.contains(rank); };
  if (error.kind == ErrorKind::kOrder && std::ranges::any_of(error.ranks, has_left)) return;
  if (error.ranks != std::vector{fault.rank}) return violate("an error that names the wrong ranks");
  // The first error may die with a coordinator, and one that hangs is evicted afterwards.
  if (site_.struck() || fault.named_at) return;
  fault.named_at = schedule_.now();
  if ((error.kind == ErrorKind::kStall) != (fault.incident == Incident::kHang) ||
      (fault.incident == Incident::kCrash &&
       !Mentions(error.message, ReportingWorker::kLastWords))) {
    return violate("an error that does not tell what happened");
  }
  if (fault.incident != Incident::kHang) return;
  if (!fault.warned) violate("an error with no warning before it");
  CheckNamesTheHang(fault, error.message, site_.config().stall_timeout);
  schedule_.Count("outcome: a hang was named");
}

void ReportingJob::CheckPostMortem(bool must_be_kept) {
  const v1::StatusReply status = site_.Status(script_.plan.name);
  if (is_void_) return;
  if (status.jobs().empty()) return must_be_kept ? Violate("has no post-mortem") : void();
  const v1::JobHistory& history = status.jobs(0).history();
  const int last_step =
      history.steps().empty() ? 0 : static_cast<int>(history.steps().rbegin()->number());
  if (history.outcome() !=
          (gives_up_ ? v1::JobHistory::OUTCOME_FAILED : v1::JobHistory::OUTCOME_FINISHED) ||
      (last_step != committed_ && !site_.struck())) {
    return Violate("has a wrong post-mortem: " + history.ShortDebugString());
  }
  if (gives_up_) CheckCause(history.cause());
}

void ReportingJob::Launch(int rank) {
  const int size = script_.plan.world_size;
  v1::Join identity;
  identity.set_job(script_.plan.name);
  identity.set_rank(script_.elastic ? 0 : rank);
  identity.set_world_size(script_.elastic ? 1 : size);
  identity.set_min_workers(script_.elastic ? size : 0);
  identity.set_max_workers(script_.elastic ? size : 0);
  workers_.push_back(std::make_unique<ReportingWorker>(identity, static_cast<int>(workers_.size()),
                                                       *this, site_, schedule_));
}

// For less than the silence timeout, but long enough for its report to be out of date.
void ReportingJob::FreezeAWaiter() {
  ReportingWorker& worker = *workers_[schedule_.Bits() % workers_.size()];
  if (site_.climate().hosts > 1 || site_.climate().faults > 0 || !worker.running() ||
      !worker.collective() || schedule_.now() < last_wait_ + kSlack || pauses_left_-- <= 0) {
    return;
  }
  schedule_.Count("fault: a rank freezes in a long wait");
  worker.Freeze(schedule_.Millis(4500, 8000));
}

void ReportingJob::CheckNamesTheHang(const Fault& fault, const std::string& message, Time timer) {
  if (schedule_.now() < fault.since + timer ||
      schedule_.now() > std::max(fault.since, last_wait_) + timer + kSlack) {
    Violate("names a hang at the wrong time: " + message);
  }
  if (!Mentions(message, fault.host) ||
      !Mentions(message, Quote(proto::PhaseWord(static_cast<v1::Phase>(fault.phase)))) ||
      (script_.watched && !Mentions(message, ReportingWorker::kHungFrame))) {
    Violate("does not say where a rank hangs: " + message);
  }
}

void ReportingJob::CheckCause(const v1::JobHistory::Cause& cause) {
  const Fault& fault = faults_.rbegin()->second;
  const std::string& message = cause.error().message();
  const bool tells =
      fault.incident == Incident::kHang
          ? cause.error().kind() == v1::ERROR_KIND_STALL
          : fault.incident == Incident::kKill || Mentions(message, ReportingWorker::kLastWords);
  if (!tells || !std::ranges::equal(cause.error().ranks(), std::vector{fault.rank}) ||
      cause.host() != fault.host || (cause.after_step() != committed_ && !site_.struck())) {
    return Violate("has a wrong first cause: " + cause.ShortDebugString());
  }
  schedule_.Count(site_.struck() ? "outcome: right first cause after a coordinator's fault"
                                 : "outcome: right first cause");
}

void ReportingJob::Violate(const std::string& what) {
  schedule_.Violate(script_.plan.name + " " + what);
}

}  // namespace gradcoord::sim
