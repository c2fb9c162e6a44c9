#include "rounds/group.h"

#include <functional>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "progress/hold_up.h"
#include "rounds/waits.h"
#include "takeover/rebuild.h"

namespace gradcoord::server {
namespace {

using std::to_string;

std::string Title(const std::string& group, const std::string& job) {
  return (group.empty() ? "" : "group " + Quote(group) + " of ") + "job " + Quote(job);
}

}  // namespace

Group::Group(std::string name, std::vector<int> ranks, Roster& roster, Budget& budget, Time settle)
    : name_(std::move(name)),
      settle_(settle),
      memory_(budget),
      context_{roster, budget, Title(name_, roster.job()), std::move(ranks), {}} {
  memory_.Force(BytesFor(members_.size()));
}

void Group::Admit(std::span<const int> ascending) {
  if (members_.Admit(ascending)) memory_.Force(BytesFor(members_.size()) - memory_.bytes());
}

std::optional<Error> Group::Restore(const RecalledGroup& recalled) {
  RebuiltRounds rounds = Rebuild(recalled, context_);
  const uint64_t first = rounds.empty() ? 1 : rounds.begin()->first;
  answers_.StartAt(first);
  for (auto& [number, results] : rounds) answers_.Add(ToMessages(std::move(results)));
  history_.Resume(sequence() - 1);

  std::optional<Error> error;
  for (int member = 0; member < members_.size(); ++member) {
    const auto found = recalled.members.find(ranks()[member]);
    const uint64_t answered = found == recalled.members.end() ? 0 : found->second.answered;
    const bool present = context_.roster[ranks()[member]].state == Peer::State::kPresent;
    const bool served = answered + 1 >= first;
    if (present && !served) error = ArgumentError("a rank lacks a result that nobody has kept");
    members_[member].entered = served && present ? answered : sequence() - 1;
  }
  DropFetchedAnswers();
  return error;
}

void Group::Contribute(int rank, const v1::Contribution& contribution, Time now) {
  const int member = members_.IndexOf(rank);
  const Members::Member& sender = members_[member];
  const v1::RoundId& round = contribution.round();
  const uint64_t expected = sender.entered + 1;
  if (round.sequence() < sender.entered || round.sequence() == 0) {
    const std::string stale = NameRound(round.sequence()) + " is over: rank " + to_string(rank) +
                              "'s next round there is " + to_string(expected) + ".";
    return context_.roster.Send(rank, ErrorResult(round, {ErrorKind::kOrder, stale, {rank}}));
  }
  const bool retry = round.sequence() == sender.entered;
  const size_t fingerprint = std::hash<std::string>()(contribution.SerializeAsString());
  if (retry && fingerprint != sender.fingerprint) {
    return Reject(rank, round, "sent two different contributions to it", now);
  }
  if (round.sequence() <= expected && round.sequence() < sequence()) {
    // The round failed without this member, or before a takeover its result reached only others.
    if (!retry) Enter(member, contribution, fingerprint);
    return context_.roster.Send(rank, answers_.For(member, round.sequence()));
  }
  if (failure_) return context_.roster.Send(rank, ErrorResult(round, *failure_));
  if (retry) {
    if (OwesSums(member)) context_.roster.Send(rank, Inquiry());
    return;
  }
  if (context_.roster[rank].waiting) {
    return Reject(rank, round, "entered it while still waiting in another", now);
  }
  if (round.sequence() != expected) {
    return Reject(rank, round, "skipped round " + to_string(expected), now);
  }

  if (!open_) {
    open_ = std::make_unique<Round>(context_, now);
    members_.AwaitAll();
  }
  Enter(member, contribution, fingerprint);
  members_.OnArrival(member);
  context_.roster[rank].waiting = true;
  context_.roster.reports.OnRound(rank, now);
  open_->Add(member, contribution, now);
  Advance(now);
}

void Group::AddShardSums(int rank, const v1::ShardSums& sums, Time now) {
  const int member = members_.IndexOf(rank);
  if (!OwesSums(member) || sums.round().sequence() != sequence()) return;
  members_.OnArrival(member);
  open_->AddShardSums(member, sums);
  Advance(now);
}

void Group::OnLeave(int rank, Time now) {
  if (!open_ || !members_[members_.IndexOf(rank)].missing) return;
  members_.OnMissingMemberLeft();
  Advance(now);
}

void Group::RepeatAlarms(int rank) {
  const int member = members_.IndexOf(rank);
  for (uint64_t missed = members_[member].entered + 1; missed < sequence(); ++missed) {
    const v1::Result& result = answers_.For(member, missed)->result();
    if (!result.has_error()) continue;
    context_.roster.Send(rank,
                         Alarm(v1::Alarm::SCOPE_ROUND, missed, proto::Decode(result.error())));
  }
}

std::optional<Error> Group::NextError(int rank) const {
  const int member = members_.IndexOf(rank);
  const uint64_t next = members_[member].entered + 1;
  if (next < sequence()) {
    const v1::Result& result = answers_.For(member, next)->result();
    if (result.has_error()) return proto::Decode(result.error());
  }
  return failure_ ? std::optional(*failure_) : std::nullopt;
}

void Group::Tick(Time now) {
  if (open_ && open_->doomed_since() && now - *open_->doomed_since() >= settle_) {
    FailDoomedRound(now);
  }
}

void Group::Fail(const std::shared_ptr<const Error>& error, Time now) {
  if (failure_) return;
  failure_ = error;
  if (open_) Release({ErrorResult(Id(sequence()), *error)}, now);
  context_.layouts.Clear();
}

std::string Group::NameOpenRound() const {
  const Signature& signature = open_->signature();
  return NameRound(sequence()) + " (" + signature.call +
         (signature.tag.empty() ? "" : " " + Quote(signature.tag)) + ")";
}

std::string Group::NameRound(uint64_t sequence) const {
  return "round " + to_string(sequence) + " of " + context_.title;
}

Message Group::Alarm(v1::Alarm::Scope scope, uint64_t sequence, const Error& error) const {
  auto message = NewMessage();
  v1::Alarm& alarm = *message->mutable_alarm();
  alarm.set_scope(scope);
  *alarm.mutable_round() = Id(sequence);
  proto::Encode(error, *alarm.mutable_error());
  return message;
}

void Group::Report(Time now, v1::GroupStatus& status) const {
  status = history_.status();
  status.set_name(name_);
  status.mutable_ranks()->Assign(ranks().begin(), ranks().end());
  if (failure_) proto::Encode(*failure_, *status.mutable_failure());
  if (!open_) return;
  v1::GroupStatus::OpenRound& round = *status.mutable_open_round();
  round.set_sequence(sequence());
  round.set_call(open_->signature().call);
  round.set_tag(open_->signature().tag);
  round.set_age_ms(std::chrono::duration_cast<std::chrono::milliseconds>(age(now)).count());
  for (const int rank : members_.WaitingRanks()) round.add_waiting_ranks(rank);
  for (const int rank : members_.MissingRanks()) round.add_missing_ranks(rank);
}

v1::RoundId Group::Id(uint64_t sequence) const {
  v1::RoundId id;
  id.set_epoch(context_.roster.epoch());
  id.set_group(name_);
  id.set_sequence(sequence);
  return id;
}

Message Group::Inquiry() const {
  auto message = NewMessage();
  *message->mutable_inquiry()->mutable_round() = Id(sequence());
  return message;
}

Answers::Messages Group::ToMessages(std::vector<v1::Result> results) const {
  Answers::Messages messages;
  for (v1::Result& result : results) {
    auto message = NewMessage();
    *result.mutable_round() = Id(sequence());
    *message->mutable_result() = std::move(result);
    messages.push_back(std::move(message));
  }
  return messages;
}

bool Group::OwesSums(int member) const {
  return open_ && members_[member].entered == sequence() && members_[member].missing;
}

void Group::Enter(int member, const v1::Contribution& contribution, size_t fingerprint) {
  members_[member].entered = contribution.round().sequence();
  members_[member].fingerprint = fingerprint;
  Peer& peer = context_.roster[ranks()[member]];
  if (peer.waiting) return;  // Keep the round that it waits in.
  peer.last_group = this;
  peer.last_sequence = contribution.round().sequence();
  peer.last_call = CallName(contribution);
}

void Group::Reject(int rank, const v1::RoundId& round, const std::string& deed, Time now) {
  const bool answered_with_the_rest = open_ && round.sequence() == sequence() &&
                                      members_[members_.IndexOf(rank)].entered == sequence();
  FailAndAlarm({ErrorKind::kOrder,
                NameRound(round.sequence()) + " is out of order: " + context_.roster.Name(rank) +
                    " " + deed +
                    ". A rank enters one round at a time, in sequence, and a retry must repeat its "
                    "contribution exactly.",
                {rank}},
               now);
  if (!answered_with_the_rest) context_.roster.Send(rank, ErrorResult(round, *failure_));
}

void Group::Advance(Time now) {
  Turnover& turnover = context_.roster.turnover;
  if (members_.gone() > 0 && (turnover.elastic || turnover.ending)) {
    turnover.failure = context_.roster.EpochOver(
        members_.GoneRanks(), "left it before " + NameOpenRound() + ". Call rejoin.");
  } else if (!open_->has_mismatch() && !open_->has_fault() && members_.gone() == 0) {
    if (members_.missing() == 0) Complete(now);
  } else if (members_.missing() == members_.gone()) {
    FailDoomedRound(now);
  } else {
    open_->MarkDoomed(now);  // Hearing from the rest tells who is the odd one.
  }
}

void Group::Complete(Time now) {
  Outcome outcome = open_->Finish();
  if (outcome.error) return FailRound(*outcome.error, now);
  if (outcome.results.empty()) {
    const Message inquiry = Inquiry();
    members_.AwaitAll();
    for (const int rank : ranks()) context_.roster.Send(rank, inquiry);
    return Advance(now);
  }
  Turnover& turnover = context_.roster.turnover;
  if (name_.empty() && open_->boundary() &&
      (turnover.newcomers > 0 || turnover.draining || !open_->leaving().empty())) {
    turnover.ending = true;
    turnover.leaving = Ascending(open_->leaving());
  }
  for (v1::Result& result : outcome.results) result.set_ending(turnover.ending);
  End(ToMessages(std::move(outcome.results)), now);
}

void Group::FailDoomedRound(Time now) {
  const std::string round = NameRound(sequence());
  if (open_->has_mismatch()) return FailAndAlarm(open_->MismatchError(round), now);
  if (members_.gone() > 0) return FailAndAlarm(ExplainLeftEarly(*this, context_.roster), now);
  if (const std::vector<int> timed_out = open_->TimedOutRanks(); !timed_out.empty()) {
    auto stall = ExplainEngineTimeout(timed_out, members_.MissingRanks(), context_.roster, now);
    if (stall) return void(context_.roster.turnover.failure = std::move(stall));
  }
  if (opening()) return FailAndAlarm(open_->FaultError(round), now);
  DropFetchedAnswers();
  if (members_.missing() > 0 && !CanEndEarly()) return;
  const bool is_symptom = open_->has_only_symptoms();
  FailRound(open_->FaultError(round), now);
  if (is_symptom) context_.roster.history.MarkErrorAsSymptom();
}

// A round that ends early leaves its error behind for the absent. BytesFor covers the first.
bool Group::CanEndEarly() const {
  if (answers_.kept() <= 1) return true;
  return answers_.kept() < limits::kRetainedRounds &&
         !context_.budget.CheckRoom(BytesFor(members_.size()));
}

void Group::FailRound(const Error& error, Time now) {
  context_.roster.ReportFailure(error);
  const Message alarm = Alarm(v1::Alarm::SCOPE_ROUND, sequence(), error);
  for (int member = 0; member < members_.size(); ++member) {
    if (members_[member].entered < sequence()) context_.roster.Send(ranks()[member], alarm);
  }
  End({ErrorResult(Id(sequence()), error)}, now);
}

void Group::FailAndAlarm(Error error, Time now) {
  if (failure_) return;
  context_.roster.ReportFailure(error);
  const Message alarm = Alarm(v1::Alarm::SCOPE_GROUP, sequence(), error);
  const auto shared = std::make_shared<const Error>(std::move(error));
  for (const int rank : ranks()) {
    context_.roster.Send(rank, alarm);
    if (!context_.roster[rank].failure) context_.roster[rank].failure = shared;
  }
  Fail(shared, now);
}

void Group::End(Answers::Messages messages, Time now) {
  Release(messages, now);
  answers_.Add(std::move(messages));
  DropFetchedAnswers();
}

// Answers those that wait in the open round, and closes it.
void Group::Release(const Answers::Messages& messages, Time now) {
  for (int member = 0; member < members_.size(); ++member) {
    if (members_[member].entered != sequence()) continue;
    context_.roster[ranks()[member]].waiting = false;
    context_.roster.reports.OnRound(ranks()[member], now);
    context_.roster.Send(ranks()[member], Answers::Of(messages, member));
  }
  ++context_.roster.rounds_ended;
  history_.Add(context_.roster, *open_, messages[0], now);
  open_.reset();
}

}  // namespace gradcoord::server
