#pragma once

#include <string>

#include "gradcoord/client/options.h"
#include "gradcoord/core/address.h"
#include "gradcoord/v1/stream.pb.h"

// What a process can find out about itself.
namespace gradcoord::client {

// With a fresh incarnation.
v1::Join MakeIdentity(const JobOptions& options);

// This machine's IP address on the route to `peer`; its host name if there is no route.
std::string LocalAddress(const Address& peer);

}  // namespace gradcoord::client
