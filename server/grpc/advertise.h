#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/core/address.h"

namespace gradcoord::server {

// What ServerOptions::advertise comes to, for a server that is bound to `bound`.
absl::StatusOr<std::string> AdvertisedAddress(const std::string& given, const Address& bound);

}  // namespace gradcoord::server
