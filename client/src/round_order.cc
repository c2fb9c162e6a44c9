#include "gradcoord/client/round_order.h"

#include <algorithm>
#include <utility>

namespace gradcoord::client {

void RoundOrder::StartEpoch() {
  groups_.clear();
  epoch_failed_ = false;
}

void RoundOrder::Enter(v1::Contribution& contribution) {
  v1::RoundId& round = *contribution.mutable_round();
  Group& group = groups_[round.group()];
  group.entered = contribution.has_open_group() ? 1 : group.entered + 1;
  round.set_sequence(group.entered);
  if (!round.group().empty()) return;
  // The boundary is the most step-like call that this process has made, so that the rounds which
  // restore or save a job's state are not taken for one.
  const int level = contribution.step().mode();
  boundary_level_ = std::max({boundary_level_, level, contribution.has_declare() ? 1 : 0});
  contribution.set_boundary(level == boundary_level_);
}

bool RoundOrder::OnAlarm(const v1::Alarm& alarm) {
  if (epoch_failed_) return false;
  Group& group = groups_[alarm.round().group()];
  if (alarm.scope() == v1::Alarm::SCOPE_GROUP) return !std::exchange(group.failed, true);
  if (alarm.scope() != v1::Alarm::SCOPE_ROUND) return FailEpoch();
  // A rank that has entered the round is not busy elsewhere, and its call gets the error.
  if (alarm.round().sequence() <= std::max(group.entered, group.alarmed)) return false;
  group.alarmed = alarm.round().sequence();
  return true;
}

bool RoundOrder::FailEpoch() { return !std::exchange(epoch_failed_, true); }

}  // namespace gradcoord::client
