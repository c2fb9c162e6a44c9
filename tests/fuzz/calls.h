#pragma once

#include <cstdint>

#include "gradcoord/v1/stream.pb.h"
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
void ReadFailure(Input& input, v1::Failure& failure);
void ReadHeartbeat(Input& input, const Caller& caller, v1::Heartbeat& heartbeat);

}  // namespace gradcoord::fuzz
