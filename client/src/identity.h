#pragma once

#include "gradcoord/client/options.h"
#include "gradcoord/v1/stream.pb.h"

// What a process can find out about itself.
namespace gradcoord::client {

// With a fresh incarnation.
v1::Join MakeIdentity(const JobOptions& options);

}  // namespace gradcoord::client
