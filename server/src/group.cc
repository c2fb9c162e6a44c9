#include "group.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <utility>

#include "factions.h"
#include "gradcoord/core/check.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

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
      context_{roster, budget, Title(name_, roster.job()), std::move(ranks), {}},
      members_(context_.ranks.size()) {
  memory_.Force(BytesFor(members_.size()));
}

bool Group::Has(int rank) const { return std::binary_search(ranks().begin(), ranks().end(), rank); }

void Group::Admit(std::span<const int> ascending) {
  if (std::includes(ranks().begin(), ranks().end(), ascending.begin(), ascending.end())) return;
  std::vector<int> all;
  std::set_union(ranks().begin(), ranks().end(), ascending.begin(), ascending.end(),
                 std::back_inserter(all));
  std::vector<Member> members(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    if (Has(all[i])) members[i] = members_[MemberOf(all[i])];
  }
  memory_.Force(BytesFor(all.size()) - BytesFor(members_.size()));
  context_.ranks = std::move(all);
  members_ = std::move(members);
  if (open_) CountMissing();
}

void Group::Contribute(int rank, const v1::Contribution& contribution, Time now) {
  const int member = MemberOf(rank);
  const uint64_t sequence = contribution.round().sequence();
  const uint64_t expected = members_[member].entered + 1;
  const size_t fingerprint = std::hash<std::string>()(contribution.SerializeAsString());
  if (sequence < expected) return Retry(member, contribution, fingerprint, now);
  if (sequence == expected &&
      sequence < sequence_) {  // It failed, or its result reached only others.
    Enter(member, contribution, fingerprint);
    return context_.roster.Send(rank, AnswerFor(member, sequence));
  }
  if (failure_) return context_.roster.Send(rank, ErrorResult(contribution.round(), *failure_));
  if (context_.roster[rank].waiting) {
    return Reject(rank, contribution.round(), "entered it while still waiting in another", now);
  }
  if (sequence != expected) {
    return Reject(rank, contribution.round(), "skipped round " + to_string(expected), now);
  }

  if (!open_) {
    open_ = std::make_unique<OpenRound>(context_, now);
    CountMissing();
  }
  Enter(member, contribution, fingerprint);
  context_.roster[rank].waiting = true;
  --open_->missing;
  open_->last_rank = rank;
  open_->last_entry = now;
  open_->boundary = open_->boundary && contribution.boundary();
  if (contribution.leaving()) open_->leaving.push_back(rank);
  open_->round.Add(member, contribution);
  Advance(now);
}

void Group::AddShardSums(int rank, const v1::ShardSums& sums, Time now) {
  const int member = MemberOf(rank);
  if (!members_[member].owes_sums || sums.round().sequence() != sequence_) return;
  members_[member].owes_sums = false;
  --open_->missing;
  open_->round.AddShardSums(member, sums);
  Advance(now);
}

void Group::OnLeave(int rank, Time now) {
  if (!open_ || !IsMissing(MemberOf(rank))) return;
  ++open_->gone;
  Advance(now);
}

void Group::RepeatAlarms(int rank) {
  const int member = MemberOf(rank);
  for (uint64_t sequence = members_[member].entered + 1; sequence < sequence_; ++sequence) {
    const v1::Result& result = AnswerFor(member, sequence)->result();
    if (!result.has_error()) continue;
    context_.roster.Send(rank, AlarmMessage(v1::Alarm::SCOPE_ROUND, Id(sequence), result.error()));
  }
}

std::optional<Error> Group::NextError(int rank) const {
  const int member = MemberOf(rank);
  const uint64_t next = members_[member].entered + 1;
  if (next < sequence_) {
    const v1::Result& result = AnswerFor(member, next)->result();
    if (result.has_error()) return proto::Decode(result.error());
  }
  return failure_ ? std::optional(*failure_) : std::nullopt;
}

void Group::Tick(Time now) {
  if (open_ && open_->doomed_since && now - *open_->doomed_since >= settle_) Condemn(now);
}

void Group::Fail(const std::shared_ptr<const Error>& error, Time now) {
  if (failure_) return;
  failure_ = error;
  if (open_) Release({ErrorResult(Id(sequence_), *error)}, error->kind, now);
  context_.layouts.Clear();
}

std::vector<int> Group::MissingRanks() const {
  std::vector<int> missing;
  for (size_t i = 0; i < members_.size(); ++i) {
    if (IsMissing(static_cast<int>(i))) missing.push_back(ranks()[i]);
  }
  return missing;
}

std::vector<int> Group::WaitingRanks() const {
  std::vector<int> waiting;
  for (size_t i = 0; i < members_.size(); ++i) {
    if (!IsMissing(static_cast<int>(i))) waiting.push_back(ranks()[i]);
  }
  return waiting;
}

bool Group::MarkWarned() { return !std::exchange(open_->warned, true); }

int Group::MemberOf(int rank) const {
  return static_cast<int>(std::lower_bound(ranks().begin(), ranks().end(), rank) - ranks().begin());
}

bool Group::IsMissing(int member) const {
  return members_[member].entered < sequence_ || members_[member].owes_sums;
}

bool Group::HasLeft(int member) const {
  const Peer::State state = context_.roster[ranks()[member]].state;
  return state == Peer::State::kLeft || state == Peer::State::kRejoining;
}

void Group::CountMissing() {
  open_->missing = 0;
  open_->gone = 0;
  for (int member = 0; member < static_cast<int>(members_.size()); ++member) {
    if (!IsMissing(member)) continue;
    ++open_->missing;
    if (HasLeft(member)) ++open_->gone;
  }
}

v1::RoundId Group::Id(uint64_t sequence) const {
  v1::RoundId id;
  id.set_epoch(context_.roster.epoch());
  id.set_group(name_);
  id.set_sequence(sequence);
  return id;
}

const Message& Group::AnswerFor(int member, uint64_t sequence) const {
  GRADCOORD_CHECK(sequence < sequence_ && sequence_ - sequence <= answers_.size());
  const std::vector<Message>& messages =
      answers_[answers_.size() - (sequence_ - sequence)].messages;
  return messages[messages.size() == 1 ? 0 : member];
}

Message Group::Inquiry() const {
  auto message = NewMessage();
  *message->mutable_inquiry()->mutable_round() = Id(sequence_);
  return message;
}

void Group::Retry(int member, const v1::Contribution& contribution, size_t fingerprint, Time now) {
  const Member& sender = members_[member];
  const int rank = ranks()[member];
  const v1::RoundId& round = contribution.round();
  if (round.sequence() < sender.entered || round.sequence() == 0) {
    const Error stale{ErrorKind::kOrder,
                      NameRound(round.sequence()) + " is over: rank " + to_string(rank) +
                          "'s next round there is " + to_string(sender.entered + 1) + ".",
                      {rank}};
    return context_.roster.Send(rank, ErrorResult(round, stale));
  }
  if (fingerprint != sender.fingerprint) {
    return Reject(rank, round, "sent two different contributions to it", now);
  }
  if (round.sequence() < sequence_) {
    context_.roster.Send(rank, AnswerFor(member, round.sequence()));
  } else if (failure_) {
    context_.roster.Send(rank, ErrorResult(round, *failure_));
  } else if (sender.owes_sums) {
    context_.roster.Send(rank, Inquiry());
  }
}

void Group::Enter(int member, const v1::Contribution& contribution, size_t fingerprint) {
  members_[member] = {contribution.round().sequence(), fingerprint};
  Peer& peer = context_.roster[ranks()[member]];
  if (peer.waiting) return;  // Keep the round that it waits in.
  peer.last_group = this;
  peer.last_sequence = contribution.round().sequence();
  peer.last_call = CallName(contribution);
}

void Group::Reject(int rank, const v1::RoundId& round, const std::string& deed, Time now) {
  const bool answered_with_the_rest =
      open_ && round.sequence() == sequence_ && members_[MemberOf(rank)].entered == sequence_;
  FailLoudly({ErrorKind::kOrder,
              NameRound(round.sequence()) + " is out of order: " + context_.roster.Name(rank) +
                  " " + deed +
                  ". A rank enters one round at a time, in sequence, and a retry must repeat its "
                  "contribution exactly.",
              {rank}},
             now);
  if (!answered_with_the_rest) context_.roster.Send(rank, ErrorResult(round, *failure_));
}

void Group::Advance(Time now) {
  Turnover& turnover = context_.roster.turnover();
  if (open_->gone > 0 && (turnover.elastic || turnover.ending)) {
    turnover.desertion = DesertionError();
  } else if (!open_->round.has_mismatch() && !open_->round.has_fault() && open_->gone == 0) {
    if (open_->missing == 0) Complete(now);
  } else if (open_->missing == open_->gone) {
    Condemn(now);
  } else if (!open_->doomed_since) {
    open_->doomed_since = now;  // Hearing from the rest tells who is the odd one.
  }
}

void Group::Complete(Time now) {
  Outcome outcome = open_->round.Finish();
  if (outcome.error) return FailRound(*outcome.error, now);
  if (outcome.results.empty()) {
    const Message inquiry = Inquiry();
    for (Member& member : members_) member.owes_sums = true;
    for (const int rank : ranks()) context_.roster.Send(rank, inquiry);
    CountMissing();
    return Advance(now);
  }
  Turnover& turnover = context_.roster.turnover();
  if (name_.empty() && open_->boundary && (turnover.newcomers > 0 || !open_->leaving.empty())) {
    turnover.ending = true;
    turnover.leaving = Ascending(std::move(open_->leaving));
  }
  for (v1::Result& result : outcome.results) result.set_ending(turnover.ending);
  End(ToMessages(std::move(outcome.results), sequence_), std::nullopt, now);
}

std::vector<Message> Group::ToMessages(std::vector<v1::Result> results, uint64_t sequence) const {
  std::vector<Message> messages;
  for (v1::Result& result : results) {
    auto message = NewMessage();
    *result.mutable_round() = Id(sequence);
    *message->mutable_result() = std::move(result);
    messages.push_back(std::move(message));
  }
  return messages;
}

void Group::Condemn(Time now) {
  const std::string round = NameRound(sequence_);
  if (open_->round.has_mismatch()) return FailLoudly(open_->round.MismatchError(round), now);
  if (open_->gone > 0) return FailLoudly(LeftEarlyError(), now);
  if (opening()) return FailLoudly(open_->round.FaultError(round), now);
  DropFetchedAnswers();
  if (open_->missing == 0 || CanEndEarly()) FailRound(open_->round.FaultError(round), now);
}

// A round that ends early leaves its error behind for the absent. BytesFor covers the first.
bool Group::CanEndEarly() const {
  if (answers_.size() <= 1) return true;
  return answers_.size() < kRetainedRounds &&
         context_.budget.Refuser(BytesFor(members_.size())) == nullptr;
}

void Group::FailRound(const Error& error, Time now) {
  context_.roster.ReportFailure(error);
  const Message result = ErrorResult(Id(sequence_), error);
  const Message alarm =
      AlarmMessage(v1::Alarm::SCOPE_ROUND, Id(sequence_), result->result().error());
  for (size_t i = 0; i < members_.size(); ++i) {
    if (members_[i].entered < sequence_) context_.roster.Send(ranks()[i], alarm);
  }
  End({result}, error.kind, now);
}

void Group::FailLoudly(Error error, Time now) {
  if (failure_) return;
  context_.roster.ReportFailure(error);
  v1::Error encoded;
  proto::Encode(error, encoded);
  const Message alarm = AlarmMessage(v1::Alarm::SCOPE_GROUP, Id(sequence_), encoded);
  const auto shared = std::make_shared<const Error>(std::move(error));
  for (const int rank : ranks()) {
    context_.roster.Send(rank, alarm);
    if (!context_.roster[rank].failure) context_.roster[rank].failure = shared;
  }
  Fail(shared, now);
}

void Group::End(std::vector<Message> messages, std::optional<ErrorKind> error, Time now) {
  Release(messages, error, now);
  Retain(std::move(messages));
  ++sequence_;
  DropFetchedAnswers();
}

void Group::Retain(std::vector<Message> messages) {
  Reservation memory(context_.budget);
  for (const Message& message : messages) memory.Force(message->ByteSizeLong());
  answers_.push_back({std::move(messages), std::move(memory)});
}

void Group::Release(const std::vector<Message>& messages, std::optional<ErrorKind> error,
                    Time now) {
  for (size_t i = 0; i < members_.size(); ++i) {
    if (members_[i].entered != sequence_) continue;
    members_[i].owes_sums = false;
    context_.roster[ranks()[i]].waiting = false;
    context_.roster.Send(ranks()[i], messages[messages.size() == 1 ? 0 : i]);
  }
  ReportRound(messages[0], error, now);
  open_.reset();
}

// A member may still ask again for the last round that it entered, and for none before.
void Group::DropFetchedAnswers() {
  uint64_t oldest = sequence_;
  for (int member = 0; member < static_cast<int>(members_.size()); ++member) {
    if (!HasLeft(member)) oldest = std::min(oldest, members_[member].entered);
  }
  while (answers_.size() > sequence_ - oldest) answers_.pop_front();
}

}  // namespace gradcoord::server
