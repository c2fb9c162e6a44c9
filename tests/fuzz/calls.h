#pragma once

#include <cstdint>

#include "gradcoord/v1/round.pb.h"
#include "input.h"

namespace gradcoord::fuzz {

// What a rank knows when it makes a call.
struct Caller {
  int rank;
  int world_size;
  const v1::Declared& layout;
};

// A call that is usually well formed, and that agrees with those which other ranks read from the
// same input.
void ReadCall(Input& input, const Caller& caller, v1::Contribution& contribution);

void ReadShardSums(Input& input, const Caller& caller, v1::ShardSums& sums);

}  // namespace gradcoord::fuzz
