#pragma once

#include "gradcoord/client/session.h"
#include "plan.h"

namespace gradcoord::sim {

struct RoundCall {
  v1::Contribution contribution;
  client::ShardSumSource shard_sums;
};

// What `rank` sends for program[index], spoilt by `mistake`. `layout` is the group's latest.
RoundCall MakeCall(const Plan& plan, int formation, int index, int rank, Trouble mistake,
                   const v1::Declared& layout);

}  // namespace gradcoord::sim
