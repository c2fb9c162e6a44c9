// Workers that leave a job, and those that are evicted from it.

#include <algorithm>
#include <utility>

#include "gradcoord/core/text.h"
#include "job.h"

namespace gradcoord::server {
namespace {

using Member = v1::JobRecord::Member;

// How long a leaver waits for a peer's receipt,
constexpr Time kLinger = std::chrono::seconds(2);
// and for a store that fails though the lease holds. The next leader would take it for dead.
constexpr Time kStoreLinger = std::chrono::seconds(10);
// Long enough for a worker to try another address and come back.
constexpr Time kSearchInterval = std::chrono::seconds(4);

}  // namespace

void Job::OnLeave(SeatId id, bool unfinished, Time now) {
  Seat& seat = seats_.at(id);
  if (seat.state == State::kLeaving) return;
  if (seat.state == State::kWaiting) {
    Unrank(seat, Member::STATE_LEFT);
    Vacate(id, std::nullopt);
    return Advance(now);
  }
  const int rank = *seat.rank;
  seat.finished = !unfinished && announced_;
  seat.leaving_since = now;
  StepOut(seat, Peer::State::kLeft, State::kLeaving);
  const Roster& roster = epoch_->roster();
  if (size_.elastic && !seat.finished && !roster.turnover().ending) {
    epoch_->Fail({ErrorKind::kMembershipChanged,
                  EpochIsOver() + roster.Name(rank) + " left. Call rejoin to go on without it." +
                      roster.EarlierFailure(rank),
                  {rank}},
                 now);
  } else {
    epoch_->Leave(rank, now);
  }
  if (!office_.leadership) {
    Unrank(seat, seat.finished ? Member::STATE_FINISHED : Member::STATE_LEFT);
    Vacate(id, std::nullopt);
  } else {
    // One receipt serves all who leave between two rounds.
    const std::pair rounds(epoch_->number(), roster.rounds_ended());
    if (std::exchange(receipt_rounds_, rounds) != rounds) {
      ++receipt_;
      for (auto& [other_id, other] : seats_) AskReceipt(other);
    }
    seat.receipt_needed = receipt_;
  }
  Advance(now);
}

void Job::OnReceipt(Seat& seat, uint64_t id) {
  if (seat.receipt_asked != id) return;
  seat.receipt = std::max(seat.receipt, id);
  seat.caught_up = true;
  AskReceipt(seat);
}

// On a new stream, receipt 0 comes first. Its echo follows the call that the worker repeats there,
// so the next receipt follows that call's result.
void Job::AskReceipt(Seat& seat) {
  if (seat.state != State::kMember || !seat.stream || !seat.replays || !announced_) return;
  const uint64_t id = seat.caught_up ? receipt_ : 0;
  if (seat.receipt >= receipt_ || seat.receipt_asked == id) return;
  seat.receipt_asked = id;
  auto message = NewMessage();
  message->mutable_receipt()->set_id(id);
  streams_.Send(*seat.stream, std::move(message));
}

void Job::ReleaseLeavers(Time now) {
  if (Count(State::kLeaving) == 0) return;
  uint64_t confirmed = receipt_;
  for (auto& [id, seat] : seats_) {
    if (seat.state != State::kMember || !seat.replays) continue;
    AskReceipt(seat);
    confirmed = std::min(confirmed, seat.receipt);
  }
  for (auto next = seats_.begin(); next != seats_.end();) {
    auto& [id, seat] = *next++;
    if (seat.state != State::kLeaving) continue;
    const Time lingered = now - seat.leaving_since;
    if (seat.version_needed == 0) {
      if (confirmed < seat.receipt_needed && lingered < kLinger) continue;
      Unrank(seat, seat.finished ? Member::STATE_FINISHED : Member::STATE_LEFT);
      seat.version_needed = version_;
    }
    const bool in_vain = office_.has_lease && now >= lenient_until_ && lingered >= kStoreLinger;
    if (stored_version_ >= seat.version_needed || in_vain) Vacate(id, std::nullopt);
  }
}

void Job::WatchSeats(Time now) {
  // Members that are all busy after a boundary keep nobody waiting who has the job's state.
  const bool awaited = size_.elastic && Count(State::kWaiting) > 0 && epoch_ && epoch_->over() &&
                       (epoch_->failure() != nullptr || ranked_ > Count(State::kMember));
  change_since_ = awaited ? change_since_.value_or(now) : std::optional<Time>();
  const bool late = change_since_ && now - *change_since_ >= config_.stall_timeout;
  std::vector<SeatId> absent;
  std::vector<SeatId> closed;
  std::vector<SeatId> silent;
  std::vector<SeatId> stuck;
  for (const auto& [id, seat] : seats_) {
    if (seat.state == State::kLeaving) continue;
    const Time quiet = now - seat.heard;
    if (recovery_ && seat.rank && recovery_->owing().contains(*seat.rank)) {
      if (quiet >= config_.silence_timeout) absent.push_back(id);
    } else if (!seat.stream) {
      const Time grace =
          seat.searching ? std::max(config_.grace, config_.silence_timeout) : config_.grace;
      if (quiet >= grace && now >= lenient_until_) closed.push_back(id);
    } else if (quiet >= config_.silence_timeout) {
      silent.push_back(id);
    } else if (late && seat.state == State::kMember) {
      stuck.push_back(id);
    }
  }
  constexpr char kSeeLog[] = "Its own log should say why";
  if (!absent.empty())
    Evict(absent, "did not reconnect after a change of coordinator", kSeeLog, now);
  if (!closed.empty()) Evict(closed, "died or lost the connection", kSeeLog, now);
  if (!silent.empty()) {
    Evict(silent, "sent nothing for " + FormatDuration(config_.silence_timeout),
          "Check whether its process is stopped or its machine cut off", now);
  }
  if (!stuck.empty()) {
    Evict(stuck, "did not rejoin within " + FormatDuration(config_.stall_timeout),
          "Take a stack trace of its training thread", now);
  }
}

// Another coordinator may lead by now, and will evict the members that do not come to it. So they
// are sent to look: at once if this one cannot help them, and otherwise now and then.
void Job::SeekLeader(Time now) {
  if (!contacted_) return;
  const bool stuck = Count(State::kMember) == 0 || !announced_ || recovery_;
  if (!next_search_) next_search_ = stuck ? now : now + kSearchInterval;
  if (now < *next_search_) return;
  next_search_ = now + kSearchInterval;
  for (auto& [id, seat] : seats_) {
    if (!seat.stream) continue;
    streams_.Dismiss(*seat.stream, Error{ErrorKind::kUnavailable, "it has lost its lease"});
    OnStreamGone(id, now);
  }
}

void Job::OnLeaseRegained(Time now) {
  lenient_until_ = now + config_.silence_timeout;
  next_search_.reset();
  last_attended_ = now;
  // What cut it off from the store may have cut it off from them, with no stream seen to close.
  for (auto& [id, seat] : seats_) seat.heard = now;
}

void Job::Evict(const std::vector<SeatId>& ids, const std::string& what, const char* remedy,
                Time now) {
  std::vector<int> ranks;
  for (const SeatId id : ids) {
    if (seats_.at(id).state == State::kMember) ranks.push_back(*seats_.at(id).rank);
  }
  std::sort(ranks.begin(), ranks.end());
  Error error{ErrorKind::kMembershipChanged, "", ranks};
  if (!ranks.empty()) {
    const Roster& roster = epoch_->roster();
    error.message = EpochIsOver() + roster.Name(ranks) + " " + what + ". " +
                    (recovery_ ? "" : roster.LastSeen(ranks[0]) + " ") + remedy +
                    (size_.elastic ? "; the others can rejoin without it."
                                   : "; once it is restarted, the others can rejoin.") +
                    roster.EarlierFailure(ranks[0]);
  }
  for (const SeatId id : ids) {
    Seat& seat = seats_.at(id);
    const bool member = seat.state == State::kMember;
    if (member) StepOut(seat, Peer::State::kLost, State::kWaiting);
    if (member && recovery_) recovery_->Excuse(*seat.rank);
    Unrank(seat, Member::STATE_LOST);
    Vacate(id, member ? error : Error{ErrorKind::kUnavailable, "this rank " + what});
  }
  if (ranks.empty()) return;
  if (recovery_) return recovery_->Fail(std::move(error));
  if (epoch_->failure() != nullptr) streams_.Warn(error.message);
  epoch_->Fail(std::move(error), now);
}

void Job::Move(Seat& seat, State state) {
  --Count(seat.state);
  ++Count(seat.state = state);
}

void Job::StepOut(Seat& seat, Peer::State peer, State state) {
  Move(seat, state);
  epoch_->roster()[*seat.rank].state = peer;
  epoch_->roster()[*seat.rank].stream.reset();
}

// The record says so too, so that the next leader does not wait for this process.
void Job::Unrank(Seat& seat, Fate fate) {
  if (!seat.rank) return;
  record_.mutable_members(*seat.rank)->set_state(fate);
  Touch();
  seat.rank.reset();
  --ranked_;
}

void Job::Vacate(SeatId id, const std::optional<Error>& error) {
  Seat& seat = seats_.at(id);
  Unrank(seat, Member::STATE_LOST);
  if (seat.stream) streams_.Dismiss(*seat.stream, error);
  --Count(seat.state);
  record_size_.Remove({seat.process.host, seat.machine});
  seats_.erase(id);
}

std::string Job::EpochIsOver() const {
  return "epoch " + std::to_string(epoch_->number()) + " of job " + Quote(name()) + " is over: ";
}

}  // namespace gradcoord::server
