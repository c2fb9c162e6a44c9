#include "trainee.h"

#include <algorithm>

#include "sim/answers.h"
#include "sim/calls.h"

namespace gradcoord::sim {
namespace {

// A coordinator with no record says what it would to an evicted worker, but keeps the stream.
bool IsUnknown(const Error& error) {
  return error.message.find("is no longer in epoch") != std::string::npos;
}

}  // namespace

Trainee::Trainee(const v1::Join& identity, int number, Supervisor& supervisor, Ledger& ledger,
                 Site& site, Schedule& schedule)
    : Process(identity, number, ledger.course().latency_ms, /*patient=*/true, site, schedule),
      supervisor_(supervisor),
      ledger_(ledger),
      site_(site),
      account_{.name = Name(), .host = Process::identity().host()} {
  Work({}, &Trainee::Join);
}

void Trainee::OnArrival(const v1::WorkerMessage& message) {
  if (!message.has_join()) return;
  ledger_.OnArrival(account_);
  // One that rejoins on a new stream is not told if it was evicted meanwhile.
  const bool is_new = std::exchange(attempt_, message.join().attempt()) != message.join().attempt();
  if (is_new && !message.join().resume()) account_.term = 0;
}

void Trainee::OnAnnounced(const Roster& roster, int rank, uint64_t term) {
  Process::OnAnnounced(roster, rank, term);
  ledger_.OnAnnounced(account_, roster, rank, term);
}

void Trainee::AskToLeave() {
  After({}, [this] {
    if (leaving_) return;
    asked_to_leave_ = true;
    session().RequestLeave();
    if (joining_ && !account_.state) Leave();
  });
}

void Trainee::Interrupt() {
  After({}, [this] {
    if (!waiting()) return;
    Harm(std::chrono::seconds(15));
    session().Interrupt();
  });
}

void Trainee::Harm(std::optional<Time> duration) {
  account_.may_blame = true;
  account_.harm_ends = std::max(account_.harm_ends.value_or(Time{}),
                                duration ? schedule().now() + *duration : Time::max());
}

void Trainee::OnAnswer(const test::Answer& answer) {
  if (leaving_) return;
  if (joining_) return OnJoined(answer);
  if (in_result()) account_.term = term();
  if (answer.error) {
    ledger_.OnError(account_, *answer.error);
    account_.evicted = account_.evicted || IsUnknown(*answer.error);
    return Work(schedule().Millis(0, 300), &Trainee::Recover);
  }
  const bool step = ledger_.plan(account_).program[index_].op == Op::kStep;
  ledger_.OnResult(account_, index_++, answer, term());
  if (answer.result.has_declared()) layout_ = answer.result.declared();
  Time work = schedule().Millis(0, schedule().OneIn(6) ? 500 : 5);
  if (step) {
    const uint64_t steps = account_.state->steps;
    if (account_.rank == 0 && (session().ending() || steps % 4 == 0)) ledger_.Save(account_);
    if (site_.IsOver(term())) supervisor_.OnOrphanedResult(*this);
    if (!failed_) work += supervisor_.PauseAfter(steps);
  }
  if (!failed_ && account_.rank == 0 &&
      index_ == static_cast<int>(ledger_.plan(account_).program.size())) {
    work += supervisor_.PauseAtEnd();
  }
  pausing_ = work > std::chrono::minutes(1);
  Work(work, &Trainee::Call);
}

void Trainee::OnFailure(const Error& error) {
  ledger_.OnError(account_, error);
  failed_ = true;
  account_.evicted = account_.evicted || dismissed() || IsUnknown(error);
  account_.term = term();
  if (waiting() || leaving_ || (!pausing_ && schedule().OneIn(2))) return;
  // The callback aborts the tensor engine, and the loop rejoins with no further call.
  schedule().Count("outcome: rejoined from inside the engine");
  Work(schedule().Millis(0, 300), &Trainee::Recover);
}

void Trainee::OnClosed(bool confirmed) {
  if (!confirmed && site_.struck()) Harm(std::nullopt);
  const bool is_sent_away = asked_to_leave_ || (session().drained() && session().ending());
  closed_well_ = finished_ && confirmed && !is_sent_away;
  finished_ ? supervisor_.OnFinished(*this) : supervisor_.OnGone(*this);
}

void Trainee::Join() {
  joining_ = true;
  StartCall().Join(now(), account_.state ? std::optional(account_.state->steps) : std::nullopt);
  supervisor_.OnCall(*this);
}

void Trainee::OnJoined(const test::Answer& answer) {
  if (!answer.error) {
    joining_ = failed_ = false;
    index_ = 0;
    ledger_.OnJoined(account_, roster(), session().joined().rank());
    return Work({}, &Trainee::Call);
  }
  const ErrorKind kind = answer.error->kind;
  schedule().Count(ErrorKindName(kind));
  if (kind == ErrorKind::kUnavailable && account_.may_blame) return Work({}, &Trainee::Join);
  // A restarted rank is refused while its predecessor looks alive.
  const bool refused = kind == ErrorKind::kJoin && !ledger_.course().elastic;
  if (!refused && !(kind == ErrorKind::kFinished && ledger_.finished())) {
    ledger_.Violate(account_, "could not join: " + Describe(*answer.error));
  }
  Work({}, &Trainee::Leave);
}

void Trainee::Work(Time duration, void (Trainee::*next)()) {
  After(duration, [this, next, ticket = ++ticket_] {
    if (ticket == ticket_) (this->*next)();
  });
}

void Trainee::Call() {
  const Plan& plan = ledger_.plan(account_);
  const int end = static_cast<int>(plan.program.size());
  while (index_ < end && !plan.Includes(index_, account_.rank)) ++index_;
  if (index_ == end) return Finish();
  if (session().ending() && plan.program[index_].op == Op::kStep) {
    return asked_to_leave_ || (session().drained() && schedule().OneIn(2)) ? Leave() : Join();
  }
  ledger_.OnCall(account_, index_, asked_to_leave_);
  MakeCall(plan, account_.formation, index_, account_.rank, Trouble::kNone, layout_, StartCall(),
           now());
  supervisor_.OnCall(*this);
}

void Trainee::Recover() {
  const bool trained = account_.state && account_.state->steps == ledger_.course().steps;
  trained ? Finish() : Join();
}

void Trainee::Finish() {
  finished_ = true;
  supervisor_.OnFinished(*this);
  Leave();
}

void Trainee::Leave() {
  // Asked to go as its epoch formed, or after the last boundary, it leaves without notice.
  if (asked_to_leave_ && (joining_ || !session().ending())) account_.may_blame = true;
  ++ticket_;
  leaving_ = account_.has_left = true;
  session().Leave(now());
  supervisor_.OnCall(*this);
}

}  // namespace gradcoord::sim
