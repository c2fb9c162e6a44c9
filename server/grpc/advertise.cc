#include "advertise.h"

#include <optional>

#include "gradcoord/core/network.h"
#include "gradcoord/core/socket_address.h"
#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

// Whether it stands for every address of a machine.
bool IsWildcard(const std::string& host) {
  const std::optional<SocketAddress> ip = SocketAddress::Parse(host);
  return ip && (IpOf(*ip->get()) == "0.0.0.0" || IpOf(*ip->get()) == "::");
}

}  // namespace

absl::StatusOr<std::string> AdvertisedAddress(const std::string& given, const Address& bound) {
  if (Trim(given).empty()) {
    if (!IsWildcard(bound.host)) return bound.ToString();
    // Not the host's name, which in a container means nothing to other machines.
    for (const InterfaceAddress& own : OutwardAddresses()) {
      // The IPv6 wildcard takes both families.
      if (IsIpv6(bound.host) || !IsIpv6(own.ip)) return Address{own.ip, bound.port}.ToString();
    }
    return Address{"127.0.0.1", bound.port}.ToString();
  }
  std::optional<Address> address = ParseAddress(given);
  if (!address) return absl::InvalidArgumentError("cannot advertise: " + BadAddress(given));
  if (IsWildcard(address->host)) {
    return absl::InvalidArgumentError("cannot advertise " + address->ToString() +
                                      ": give a name or address at which workers reach this host");
  }
  if (address->port == 0) address->port = bound.port;
  return address->ToString();
}

}  // namespace gradcoord::server
