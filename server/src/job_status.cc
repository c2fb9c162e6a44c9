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

}  // namespace

void Job::Report(Time now, size_t& room, v1::JobStatus& status) const {
  status.set_name(name_);
  status.set_world_size(world_size_);
  status.set_epoch(epoch_ ? epoch_->number() : 0);
  const Error* failure = epoch_ ? epoch_->failure() : nullptr;
  if (failure != nullptr) proto::Encode(*failure, *status.mutable_failure());
  status.set_state(joining_ > 0         ? v1::JobStatus::STATE_FORMING
                   : failure != nullptr ? v1::JobStatus::STATE_FAILED
                                        : v1::JobStatus::STATE_RUNNING);

  for (int rank = 0; rank < world_size_; ++rank) {
    const auto found = seats_.find(rank);
    const Seat* seat = found == seats_.end() ? nullptr : &found->second;
    if (seat == nullptr && !epoch_) continue;
    if (room == 0) return status.set_truncated(true);
    v1::MemberStatus& member = *status.add_members();
    member.set_rank(rank);
    if (seat == nullptr || seat->in_epoch) {
      ReportPeer(epoch_->roster()[rank], member);
    } else {
      ReportProcess(seat->process, member);
      member.set_state(v1::MemberStatus::STATE_JOINING);
    }
    if (seat != nullptr) {
      member.set_silent_ms(
          std::chrono::floor<std::chrono::milliseconds>(now - seat->heard).count());
      if (!seat->stream) member.set_state(v1::MemberStatus::STATE_DISCONNECTED);
    }
    room -= std::min(room, member.ByteSizeLong());
  }
  if (epoch_) epoch_->ReportGroups(now, room, status);
}

}  // namespace gradcoord::server
