// Storing a job's record, and taking the job over from it.

#include <utility>

#include "gradcoord/core/text.h"
#include "job.h"
#include "record.h"

namespace gradcoord::server {
namespace {

using std::to_string;

constexpr Time kWriteRetry = std::chrono::milliseconds(500);

}  // namespace

uint64_t Job::Touch() {
  ++version_;
  if (!office_.leadership) stored_version_ = version_;
  return version_;
}

void Job::Write(Time now) {
  if (stored_version_ == version_ || writing_version_ || !office_.has_lease || now < next_write_) {
    return;
  }
  writing_version_ = version_;
  streams_.output().writes.push_back({name(), over_ ? std::nullopt : std::optional(record_)});
}

void Job::OnStored(const std::optional<std::string>& failure, Time now) {
  const std::optional<uint64_t> version = std::exchange(writing_version_, std::nullopt);
  if (!version) return;
  if (failure && failure != store_failure_) {
    streams_.Warn(name(), record_.epoch(),
                  {ErrorKind::kUnavailable, "job " + Quote(name()) + " cannot be stored, so no " +
                                                "epoch forms until it can: " + *failure});
  }
  store_failure_ = failure;
  if (failure) {
    next_write_ = now + kWriteRetry;
  } else {
    stored_version_ = *version;
  }
  ReleaseLeavers(now);
  Advance(now);
}

void Job::Restore(v1::JobRecord record, Time now) {
  record_ = std::move(record);
  epoch_ = std::make_unique<Epoch>(
      Roster(name(), record_.epoch(), PeersOf(record_), size_.elastic, streams_), config_, budget_);
  std::set<int> present;
  for (int rank = 0; rank < record_.members_size(); ++rank) {
    const v1::JobRecord::Member& member = record_.members(rank);
    if (member.state() != v1::JobRecord::Member::STATE_PRESENT) continue;
    present.insert(rank);
    seats_[size_.elastic ? member.incarnation() : static_cast<SeatId>(rank)] = {
        .incarnation = member.incarnation(),
        .process = epoch_->roster()[rank].process,
        .machine = record_.places(static_cast<int>(member.place())).machine(),
        .state = State::kMember,
        .rank = rank,
        .heard = now};
  }
  for (const auto& [id, seat] : seats_) record_size_.Add({seat.process.host, seat.machine});
  ranked_ = Count(State::kMember) = static_cast<int>(present.size());
  CountNeighbours(record_, seats_);
  last_attended_ = now;
  contacted_ = present.empty();
  if (present.empty()) return;
  recovery_ = std::make_unique<Recovery>(record_.members_size(), std::move(present), budget_);
  streams_.Info("job " + Quote(name()) + " was taken over in epoch " + to_string(record_.epoch()));
}

void Job::Recall(Seat& seat) {
  // One that never heard of the epoch has nothing to replay.
  if (seat.known_epoch != epoch_->number() || !seat.replays) return recovery_->Excuse(*seat.rank);
  recovery_->Restart(*seat.rank);
  auto message = NewMessage();
  message->mutable_recall();
  streams_.Send(*seat.stream, std::move(message));
}

void Job::OnReplay(SeatId id, const v1::Replay& replay, Time now) {
  if (auto problem = recovery_->Add(*seats_.at(id).rank, replay)) {
    Evict({id}, "could not replay what it knew to a new coordinator (" + *problem + ")",
          "It can rejoin", now);
  }
  Advance(now);
}

// Evictions have been stored by now. Otherwise a later leader could take from an evicted member the
// result of a round that this one is about to fail.
void Job::FinishRecovery(Time now) {
  const std::unique_ptr<Recovery> recovery = std::move(recovery_);
  std::vector<int> lost;
  for (int rank = 0; rank < record_.members_size(); ++rank) {
    if (epoch_->roster()[rank].state == Peer::State::kLost) lost.push_back(rank);
  }
  if (!lost.empty()) {
    recovery->Fail({ErrorKind::kMembershipChanged,
                    EpochIsOver() + epoch_->roster().Name(lost) + " was lost. Call rejoin.", lost});
  }
  if (!epoch_->Restore(*recovery, now)) {
    recovery->Fail({ErrorKind::kMembershipChanged,
                    EpochIsOver() + "a new coordinator could not rebuild it. Call rejoin."});
  }
  if (recovery->failure()) epoch_->Fail(*recovery->failure(), now);
  hosts_ = HostsOf(seats_);
  for (auto& [id, seat] : seats_) {
    if (seat.state != State::kMember) continue;
    if (!seat.resumes && seat.known_epoch >= epoch_->number()) {
      Rejoin(seat, now);
    } else if (seat.stream) {
      Attach(seat);
    }
  }
  if (epoch_->failure() == nullptr) {
    streams_.Info("job " + Quote(name()) + " goes on in epoch " + to_string(epoch_->number()));
  }
}

}  // namespace gradcoord::server
