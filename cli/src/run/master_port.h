#pragma once

#include "absl/status/statusor.h"
#include "gradcoord/core/descriptor.h"

namespace gradcoord::cli {

// A free port, for rank 0 of a torch script to listen on whenever it gets that far.
struct MasterPort {
  int number = 0;
  Descriptor claim;  // No other run takes the port while this is open.
};

absl::StatusOr<MasterPort> ClaimMasterPort();

}  // namespace gradcoord::cli
