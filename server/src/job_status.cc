// A job as `gradcoord status` sees it.

#include <algorithm>

#include "gradcoord/proto/convert.h"
#include "job.h"

namespace gradcoord::server {
namespace {

void ReportProcess(const Process& process, v1::MemberStatus& status) {
  status.set_host(process.host);
  status.set_pid(process.pid);
}

void ReportPeer(const Peer& peer, v1::MemberStatus& status) {
  ReportProcess(peer.process, status);
  if (peer.state == Peer::State::kPresent) {
    status.set_state(peer.waiting ? v1::MemberStatus::STATE_WAITING
                                  : v1::MemberStatus::STATE_WORKING);
  } else {
    status.set_state(peer.state == Peer::State::kLeft ? v1::MemberStatus::STATE_LEFT
                                                      : v1::MemberStatus::STATE_LOST);
  }
  if (peer.last_group == nullptr) return;
  status.set_last_group(peer.last_group->name());
  status.set_last_sequence(peer.last_sequence);
  status.set_last_call(peer.last_call);
}

void ReportSeat(const Seat& seat, Time now, v1::MemberStatus& status) {
  if (seat.state == Seat::State::kWaiting) {
    ReportProcess(seat.process, status);
    status.set_state(v1::MemberStatus::STATE_JOINING);
  }
  status.set_silent_ms(std::chrono::floor<std::chrono::milliseconds>(now - seat.heard).count());
  if (!seat.stream) status.set_state(v1::MemberStatus::STATE_DISCONNECTED);
}

}  // namespace

void Job::Report(Time now, size_t& room, v1::JobStatus& status) const {
  status.set_name(name());
  status.set_world_size(size_.elastic ? record_.members_size() : size_.max);
  status.set_epoch(record_.epoch());
  status.set_min_workers(size_.elastic ? size_.min : 0);
  status.set_max_workers(size_.elastic ? size_.max : 0);
  const Error* failure = epoch_ ? epoch_->failure() : nullptr;
  if (failure != nullptr) proto::Encode(*failure, *status.mutable_failure());
  const bool forming = !announced_ || (size_.elastic && Count(State::kMember) == 0 && !over_) ||
                       (Count(State::kWaiting) > 0 && (!size_.elastic || epoch_->over()));
  status.set_state(recovery_            ? v1::JobStatus::STATE_RECOVERING
                   : forming            ? v1::JobStatus::STATE_FORMING
                   : failure != nullptr ? v1::JobStatus::STATE_FAILED
                                        : v1::JobStatus::STATE_RUNNING);
  if (recovery_ || forming) status.set_waiting_for(WaitingFor());

  std::vector<const Seat*> by_rank(status.world_size());
  std::vector<const Seat*> unranked;
  for (const auto& [id, seat] : seats_) {
    if (seat.state == State::kLeaving) continue;
    if (!size_.elastic || seat.rank) by_rank[size_.elastic ? *seat.rank : id] = &seat;
    if (size_.elastic && seat.state == State::kWaiting) unranked.push_back(&seat);
  }
  for (int rank = 0; rank < status.world_size(); ++rank) {
    const Seat* seat = by_rank[rank];
    if (seat == nullptr && !epoch_) continue;
    if (room == 0) return status.set_truncated(true);
    v1::MemberStatus& member = *status.add_members();
    member.set_rank(rank);
    if (seat == nullptr || seat->state == State::kMember)
      ReportPeer(epoch_->roster()[rank], member);
    if (seat != nullptr) ReportSeat(*seat, now, member);
    room -= std::min(room, member.ByteSizeLong());
  }
  for (const Seat* seat : unranked) {
    if (room == 0) return status.set_truncated(true);
    ReportSeat(*seat, now, *status.add_unranked());
    room -= std::min(room, status.unranked().rbegin()->ByteSizeLong());
  }
  if (epoch_) epoch_->ReportGroups(now, room, status);
}

}  // namespace gradcoord::server
