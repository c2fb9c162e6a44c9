#include "gradcoord/client/round_order.h"

#include <algorithm>

namespace gradcoord::client {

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

bool RoundOrder::OnAlarm(const v1::RoundId& round) {
  Group& group = groups_[round.group()];
  // A rank that has entered the round is not busy elsewhere, and its call gets the error.
  if (round.sequence() <= std::max(group.entered, group.alarmed)) return false;
  group.alarmed = round.sequence();
  return true;
}

}  // namespace gradcoord::client
