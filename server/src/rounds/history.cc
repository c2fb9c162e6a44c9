#include "rounds/history.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "gradcoord/core/text.h"
#include "gradcoord/proto/describe.h"

namespace gradcoord::server {

namespace {

// Compares the ranks' work, and tells of one that is slow.
Pace::Verdict EndTimedStep(Roster& roster) {
  const Pace::Verdict verdict = roster.pace.EndStep();
  if (const std::optional<v1::Straggler> straggler = roster.Straggler()) {
    roster.history.OnStraggler(*straggler);
    if (verdict.is_news) {
      roster.streams().Warn("in job " + Quote(roster.job()) + ", " +
                            proto::DescribeStraggler(*straggler));
    }
  }
  return verdict;
}

}  // namespace

void History::Add(Roster& roster, const Round& round, const Message& answer, Time now) {
  const Signature& signature = round.signature();
  const std::string_view call = signature.call;
  const v1::Result& result = answer->result();
  const bool is_step = result.has_step() && !round.is_rehearsal();
  const bool is_timed = is_step && round.is_timed();
  const Pace::Verdict verdict = is_timed ? EndTimedStep(roster) : Pace::Verdict();
  const Time duration = now - round.since();

  status_.set_rounds(status_.rounds() + 1);
  auto& recent = *status_.mutable_recent_rounds();
  if (recent.size() < kRecent) {
    recent.Add();
  } else {
    std::rotate(recent.pointer_begin(), recent.pointer_begin() + 1, recent.pointer_end());
  }
  v1::GroupStatus::PastRound& past = *recent.rbegin();
  past.set_sequence(result.round().sequence());
  past.set_call(signature.call);
  past.set_tag(signature.tag);
  past.set_duration_us(duration.count());
  past.set_last_rank(verdict.slowest.value_or(round.last_rank()));
  past.set_error(result.error().kind());
  past.set_nonfinite(result.step().has_origin());
  if (!result.has_error()) {
    roster.history.OnRoundPassed();
    CountLast(is_timed ? verdict.slowest : round.last_rank(), is_timed);
  }

  Event event{.kind = Event::Kind::kRoundEnded,
              .job = roster.job(),
              .epoch = roster.epoch(),
              .call = signature.call,
              .whole_job = result.round().group().empty(),
              .duration = duration,
              .wait = std::max(round.last_entry() - round.since(), verdict.lost)};
  if (result.has_error()) event.error = Error{static_cast<ErrorKind>(result.error().kind())};
  if (is_step) {
    event.step = {answer, &result.step()};
    event.step_number = round.step_number();
    event.has_loss = call == "finish_step";
    // A script may measure any gradients at any time, and a veto measures nothing. Groups have
    // norms of their own, which would not make one curve.
    if (event.whole_job && call != "measure" && result.step().vetoed_by().empty()) {
      event.step_number = roster.history.OnStep(event.step_number, result.step(), event.has_loss,
                                                signature.settings.loss_scale != 1, roster);
    }
  }
  roster.streams().Report(std::move(event));
}

void History::CountLast(std::optional<int> rank, bool is_timed) {
  if (is_timed && timed_steps_++ == 0) times_last_.clear();
  if (!is_timed && timed_steps_ > 0) return;
  if (rank) {
    const uint64_t times = ++times_last_[*rank];
    const uint64_t most = times_last_[leader_];
    if (times > most || (times == most && *rank < leader_)) leader_ = *rank;
  }
  constexpr uint64_t kFewSteps = 5;
  const uint64_t most = times_last_[leader_];
  status_.clear_usually_last_rank();
  status_.clear_usually_last_rounds();
  if (is_timed && (most < kFewSteps || 2 * most <= timed_steps_)) return;
  status_.set_usually_last_rank(leader_);
  status_.set_usually_last_rounds(most);
}

}  // namespace gradcoord::server
