// What a group says of its rounds: in errors, in the status, and to those who watch.

#include <utility>

#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "group.h"

namespace gradcoord::server {

using std::to_string;

std::string Group::NameOpenRound() const {
  const Signature& signature = open_->round.signature();
  return NameRound(sequence_) + " (" + signature.call +
         (signature.tag.empty() ? "" : " " + Quote(signature.tag)) + ")";
}

std::string Group::NameRound(uint64_t sequence) const {
  return "round " + to_string(sequence) + " of " + context_.title;
}

void Group::Report(Time now, v1::GroupStatus& status) const {
  status.set_name(name_);
  status.mutable_ranks()->Assign(ranks().begin(), ranks().end());
  if (failure_) proto::Encode(*failure_, *status.mutable_failure());
  history_.Report(status);
  if (!open_) return;
  v1::GroupStatus::OpenRound& round = *status.mutable_open_round();
  round.set_sequence(sequence_);
  round.set_call(open_->round.signature().call);
  round.set_tag(open_->round.signature().tag);
  round.set_age_ms(std::chrono::duration_cast<std::chrono::milliseconds>(age(now)).count());
  for (const int rank : WaitingRanks()) round.add_waiting_ranks(rank);
  for (const int rank : MissingRanks()) round.add_missing_ranks(rank);
}

void Group::ReportRound(const Message& answer, std::optional<ErrorKind> error, Time now) {
  const Signature& signature = open_->round.signature();
  history_.Add({sequence_, signature.call, signature.tag, age(now), open_->last_rank, error});
  Roster& roster = context_.roster;
  roster.CountRound();
  if (!roster.streams().watched()) return;
  Event event{.kind = Event::Kind::kRoundEnded,
              .job = roster.job(),
              .epoch = roster.epoch(),
              .call = signature.call,
              .whole_job = name_.empty(),
              .duration = age(now),
              .wait = open_->last_entry - open_->since,
              .last_rank = open_->last_rank};
  if (error) event.error = Error{*error};
  if (answer->result().has_step()) {
    event.step = {answer, &answer->result().step()};
    event.step_number = signature.settings.step;
    event.has_loss = signature.call == std::string_view("finish_step");
  }
  roster.streams().Report(std::move(event));
}

std::vector<int> Group::GoneRanks() const {
  std::vector<int> gone = MissingRanks();
  std::erase_if(gone, [this](int rank) { return !HasLeft(MemberOf(rank)); });
  return gone;
}

Error Group::LeftEarlyError() const {
  std::vector<int> left = GoneRanks();
  const Roster& roster = context_.roster;
  std::string message = roster.Name(left) + " left while " + FormatRanks(WaitingRanks()) +
                        " still had " + NameOpenRound() + " to do. " + roster.LastSeen(left[0]) +
                        " Every rank must make the same number of calls; look for a loop that "
                        "ends sooner there, or for an error in its own log." +
                        roster.EarlierFailure(left[0]);
  return {ErrorKind::kOrder, std::move(message), std::move(left)};
}

Error Group::DesertionError() const {
  std::vector<int> gone = GoneRanks();
  const Roster& roster = context_.roster;
  std::string message = "epoch " + to_string(roster.epoch()) + " of job " + Quote(roster.job()) +
                        " is over: " + roster.Name(gone) + " left it before " + NameOpenRound() +
                        ". Call rejoin." + roster.EarlierFailure(gone[0]);
  return {ErrorKind::kMembershipChanged, std::move(message), std::move(gone)};
}

}  // namespace gradcoord::server
