#pragma once

#include <optional>
#include <string>

#include "gradcoord/core/address.h"

namespace gradcoord::server {

// Why nothing can listen on `address`, or nothing. gRPC itself reports only that it failed.
std::optional<std::string> ProbeListen(const Address& address);

}  // namespace gradcoord::server
