// When a job's next epoch forms, and when the job ends.

#include <algorithm>
#include <utility>

#include "gradcoord/core/text.h"
#include "job.h"
#include "record.h"

namespace gradcoord::server {
namespace {

using std::to_string;

// A steady trickle of arrivals puts the start off by no more than this many `gather` times.
constexpr int kLongestGather = 5;
// So that one whose Goodbye is lost does not start the job again.
constexpr size_t kRememberedSpares = 1024;

}  // namespace

// Takes every step that is due. It is cheap when none is.
void Job::Advance(Time now) {
  if (recovery_ && recovery_->owing().empty() && stored_version_ == version_) FinishRecovery(now);
  if (Count(State::kMember) == 0 && !recovery_) {
    ReleaseLeavers(now);
    EndIfDone();
  }
  if (Count(State::kMember) > 0 || Count(State::kWaiting) < size_.min) {
    quorum_since_.reset();
  } else if (!quorum_since_) {
    quorum_since_ = now;
  }
  if (ReadyToForm(now)) Form();
  Write(now);
  if (!announced_ && stored_version_ >= epoch_version_) Announce();
}

void Job::EndIfDone() {
  if (over_ || ranked_ > 0) return;
  finished_ = size_.elastic &&
              std::any_of(record_.members().begin(), record_.members().end(), [](auto& member) {
                return member.state() == v1::JobRecord::Member::STATE_FINISHED;
              });
  for (auto next = seats_.begin(); finished_ && next != seats_.end();) {
    const auto& [id, seat] = *next++;
    if (seat.state != State::kWaiting) continue;
    if (spares_.size() < kRememberedSpares) spares_.push_back(seat.incarnation);
    Vacate(id, JobFinished(name()));
  }
  // An elastic job that has lost everybody keeps its record, so that its epochs go on rising.
  const bool refillable = size_.elastic && epoch_ && !finished_ && !abandoned_;
  if (Count(State::kWaiting) > 0 || refillable) return;
  over_ = true;
  if (!epoch_) return;
  const uint64_t version = Touch();
  for (auto& [id, seat] : seats_) seat.version_needed = version;
}

bool Job::ReadyToForm(Time now) const {
  if (!quorum_since_ || recovery_ || !office_.has_lease) return false;
  if (ranked_ == 0 && Count(State::kWaiting) < size_.max && now - last_arrival_ < config_.gather &&
      now - *quorum_since_ < kLongestGather * config_.gather) {
    return false;
  }
  int connected = 0;
  for (const auto& [id, seat] : seats_) {
    if (seat.state != State::kWaiting) continue;
    if (seat.rank && !seat.stream) return false;  // A survivor is worth its grace.
    connected += seat.stream ? 1 : 0;
  }
  return connected >= size_.min;
}

void Job::Form() {
  record_ = NextRecord(record_, size_, seats_);
  if (epoch_) record_.set_committed_rounds(epoch_->rounds());
  CountNeighbours(record_, seats_);
  hosts_ = HostsOf(seats_);
  for (auto& [id, seat] : seats_) {
    if (seat.rank) Move(seat, State::kMember);
  }
  ranked_ = record_.members_size();
  epoch_ = std::make_unique<Epoch>(
      Roster(name(), record_.epoch(), PeersOf(record_), size_.elastic, streams_), config_, budget_);
  epoch_version_ = Touch();
  announced_ = false;
  quorum_since_.reset();
  change_since_.reset();
}

void Job::Announce() {
  announced_ = true;
  for (auto& [id, seat] : seats_) {
    if (seat.state == State::kMember && seat.stream) Attach(seat);
  }
  streams_.Info("job " + Quote(name()) + " formed epoch " + to_string(record_.epoch()) +
                " with world_size=" + to_string(record_.members_size()));
  streams_.Report({Event::Kind::kEpochFormed, name(), record_.epoch()});
}

int Job::Newcomers() const {
  if (!size_.elastic) return 0;
  const int survivors = std::max(ranked_ - Count(State::kMember), 0);
  return std::max(std::min(Count(State::kWaiting) - survivors, size_.max - ranked_), 0);
}

std::string Job::WaitingFor() const {
  if (!office_.has_lease) {
    const std::string& why = office_.lease_trouble;
    return "its coordinator to renew its lease" + (why.empty() ? "" : ": " + why);
  }
  if (store_failure_) return "its coordinator's store: " + *store_failure_;
  if (recovery_ && !recovery_->owing().empty()) {
    const std::vector<int> owing(recovery_->owing().begin(), recovery_->owing().end());
    return "its members to reconnect (" + FormatRanks(owing) + ")";
  }
  if (recovery_ || !announced_) return "its coordinator's store";
  if (!size_.elastic) {
    std::vector<int> missing;
    auto seat = seats_.begin();
    for (int rank = 0; rank < size_.max; ++rank) {
      const bool held = seat != seats_.end() && seat->first == static_cast<SeatId>(rank);
      if (!held || seat->second.state != State::kWaiting) missing.push_back(rank);
      if (held) ++seat;
    }
    return missing.empty() ? "a rank to reconnect" : FormatRanks(missing);
  }
  const int workers = Count(State::kWaiting) + Count(State::kMember);
  if (workers < size_.min) {
    return FormatCount(size_.min - workers, "more worker") + ": it has " + to_string(workers) +
           ", and min_workers=" + to_string(size_.min);
  }
  if (Count(State::kMember) == 0) return "any more workers that are starting";
  if (epoch_->over()) return "its members to rejoin (" + FormatRanks(MemberRanks()) + ")";
  if (ranked_ < size_.max) return "its members to finish a step";
  return "a member to go: it has max_workers=" + to_string(size_.max) + ", and the rest are spares";
}

std::vector<int> Job::MemberRanks() const {
  std::vector<int> ranks;
  for (const auto& [id, seat] : seats_) {
    if (seat.state == State::kMember) ranks.push_back(*seat.rank);
  }
  std::sort(ranks.begin(), ranks.end());
  return ranks;
}

}  // namespace gradcoord::server
