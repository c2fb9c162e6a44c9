#include "reporting_worker.h"

#include <utility>

#include "reporting_job.h"
#include "sim/calls.h"

namespace gradcoord::sim {
namespace {

// The first two are once an epoch.
enum Stage {
  kOpeningPair,
  kDeclaring,
  kLoadingData,
  kGoingForward,
  kInPairCollective,
  kGoingBackward,
  kInPairRound,
  kInCollective,
  kInStepRound,
  kOptimizing,
  kStages
};

v1::Failure LastWords(const char* reason, v1::Failure::Source source,
                      std::optional<ErrorKind> kind = {}) {
  v1::Failure failure;
  failure.set_reason(reason);
  failure.set_source(source);
  if (kind) failure.set_kind(static_cast<v1::ErrorKind>(*kind));
  return failure;
}

}  // namespace

ReportingWorker::ReportingWorker(const v1::Join& identity, int number, ReportingJob& job,
                                 Site& site, Schedule& schedule)
    : Process(identity, number, job.script().plan.latency_ms, /*patient=*/true, site, schedule,
              job.script().watched),
      job_(job),
      script_(job.script()) {
  Then(schedule.Millis(0, 300), [this] { Join(); });
}

void ReportingWorker::Release(int formation, const OpenCollective& collective) {
  After(schedule().Millis(0, 2), [=, this] {
    if (formation != formation_ || collective != collective_) return;
    LeaveCollective();
    // A thread that only looks can follow may go some way to its next mark.
    Continue(!script_.marks_waits && schedule().OneIn(4) ? schedule().Millis(0, 3000) : Time{});
  });
}

void ReportingWorker::BreakEngine() {
  After(schedule().Millis(0, 40), [this] {
    if (!collective_) return;
    schedule().Count("outcome: a rank left on the engine's error");
    job_.OnSymptom(*this);
    Leave(LastWords("lost a peer", v1::Failure::SOURCE_ENGINE));
  });
}

void ReportingWorker::OnAnswer(const test::Answer& answer) {
  if (leaving_) return;
  if (answer.error) {
    job_.CheckError(*this, *answer.error);
    failure_ = answer.error->kind;
  } else if (std::exchange(joining_, false)) {
    formation_ = roster().formation;
    rank_ = session().joined().rank();
    steps_ = static_cast<int>(session().joined().progress());
    stage_ = kOpeningPair;
    failure_.reset();
    entered_ = {{"0", 0}, {"1", 0}};
    job_.OnJoined(*this);
  } else if (answer.result.has_declared()) {
    layout_ = answer.result.declared();
  } else if (answer.result.has_step()) {
    job_.OnStep(++*steps_);
  }
  Continue();
}

// The callback aborts the engine, and other work, but cannot reach a thread that hangs.
void ReportingWorker::OnFailure(const Error& error) {
  job_.CheckError(*this, error);
  failure_ = error.kind;
  if (hangs_ || leaving_ || waiting()) return;
  LeaveCollective();
  Continue(schedule().Millis(0, 300));
}

void ReportingWorker::OnWarning(const StallWarning& warning) { job_.CheckWarning(*this, warning); }

void ReportingWorker::OnLook(bool overdue) {
  After(schedule().Millis(0, 30), [this, overdue] {
    const std::string stack = hangs_ ? kHungFrame : "train.py:3 in main";
    if (overdue) return reporter().SawStack(stack);
    if (is_locked_) return;
    reporter().Saw({.marks = reporter().marks(),
                    .stack = stack,
                    .place = place_,
                    .phase = seen_phase_,
                    .sees_waits = true,
                    .collective = collective_,
                    .entered = entered_});
  });
}

void ReportingWorker::OnClosed(bool confirmed) {
  if (!confirmed) job_.OnUnconfirmedLeave();
}

void ReportingWorker::Then(Time delay, std::function<void()> next) {
  After(delay, [this, next = std::move(next), ticket = ++ticket_] {
    if (ticket == ticket_) next();
  });
}

void ReportingWorker::Continue(Time delay) {
  ++place_;
  seen_phase_.reset();
  Then(delay, [this] { failure_ ? Recover() : RunStage(); });
}

void ReportingWorker::RunStage() {
  if (stage_ == kStages) stage_ = kLoadingData;
  const bool in_pair = rank_ < 2;
  switch (stage_++) {
    case kOpeningPair:
      return in_pair ? Call(Script::kOpenPair) : RunStage();
    case kDeclaring:
      return Call(Script::kDeclare);
    case kLoadingData:
      if (steps_ == script_.steps) return Leave();
      reporter().SetStep(*steps_ + 1);
      return Work(Phase::kData);
    case kGoingForward:
      return Work(Phase::kForward);
    case kInPairCollective:
      return in_pair && script_.has_pair_collective ? Enter(1) : RunStage();
    case kGoingBackward:
      return Work(Phase::kBackward);
    case kInPairRound:
      return in_pair && script_.has_pair_round ? Call(Script::kPairRound) : RunStage();
    case kInCollective:
      return script_.has_collective ? Enter(0) : RunStage();
    case kInStepRound:
      return Call(Script::kStep);
    default:
      return Work(Phase::kOptimizer);
  }
}

// Each phase varies by 5%, and a slow rank's step is a fifth longer.
void ReportingWorker::Work(Phase phase) {
  reporter().SetPhase(phase);
  const int step = *steps_ + (phase == Phase::kOptimizer ? 0 : 1);
  if (const auto incident = job_.TakeIncident(*this, step, phase)) return Suffer(*incident, phase);
  const bool is_slow = script_.slow_rank == rank_ && script_.slow_phase == phase;
  Continue(script_.phase_time * (schedule().Between(95, 105) + (is_slow ? 80 : 0)) / 100);
}

void ReportingWorker::Suffer(Incident incident, Phase phase) {
  const Time lasts = schedule().Millis(80000, 180000);
  switch (incident) {
    case Incident::kLongWork:
      schedule().Count("incident: long work");
      return KeepBusy(now() + lasts);
    case Incident::kLongPhase:
      schedule().Count("incident: long phase");
      if (script_.watched && schedule().OneIn(2)) {  // Only its stack tells.
        seen_phase_ = Phase::kCompilation;
        return Then(lasts, [this] { Continue(schedule().Millis(0, 3000)); });
      }
      reporter().SetPhase(static_cast<Phase>(schedule().Between(7, 9)));
      return Then(lasts, [this, phase] {
        reporter().SetPhase(phase);
        Continue();
      });
    case Incident::kHang:
      hangs_ = true;
      is_locked_ = script_.watched && schedule().OneIn(3);
      return schedule().Count(is_locked_ ? "incident: hang with the interpreter locked"
                                         : "incident: hang");
    case Incident::kCrash:
      schedule().Count("incident: crash");
      return Then(schedule().Millis(0, 40),
                  [this] { Leave(LastWords(kLastWords, v1::Failure::SOURCE_OWN)); });
    case Incident::kKill:
      schedule().Count("incident: kill");
      return Kill(!schedule().OneIn(3));
  }
}

void ReportingWorker::KeepBusy(Time until) {
  if (now() >= until) return Continue();
  script_.watched ? void(++place_) : reporter().Mark();
  Then(schedule().Millis(500, 2000), [this, until] { KeepBusy(until); });
}

void ReportingWorker::Enter(int group) {
  const std::string name = std::to_string(group);
  collective_ = {name, script_.plan.groups[group], ++entered_[name], "all_reduce"};
  ++place_;
  if (script_.marks_waits) reporter().EnterEngine("all_reduce");
  job_.OnEnter(*this);
}

void ReportingWorker::LeaveCollective() {
  if (std::exchange(collective_, std::nullopt) && script_.marks_waits) reporter().LeaveEngine();
}

void ReportingWorker::Call(Script::Index index) {
  MakeCall(script_.plan, formation_, index, rank_, Trouble::kNone, layout_, StartCall(), now());
  job_.OnCall(*this);
}

void ReportingWorker::Join() {
  joining_ = true;
  StartCall().Join(now(), steps_);
}

void ReportingWorker::Recover() {
  if (!job_.gives_up()) return Join();
  Leave(LastWords("raised the job's error", v1::Failure::SOURCE_OWN, failure_));
}

void ReportingWorker::Leave(std::optional<v1::Failure> failure) {
  ++ticket_;
  leaving_ = true;
  LeaveCollective();
  session().Leave(now(), std::move(failure));
}

}  // namespace gradcoord::sim
