#include "advertise.h"

#include <arpa/inet.h>
#include <netinet/in.h>

#include <optional>

#include "gradcoord/core/network.h"
#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

// The family of a host that stands for every address of a machine.
std::optional<int> WildcardFamily(const std::string& host) {
  in_addr four{};
  in6_addr six{};
  if (inet_aton(host.c_str(), &four) != 0 && four.s_addr == INADDR_ANY) return AF_INET;
  if (inet_pton(AF_INET6, host.c_str(), &six) == 1 && IN6_IS_ADDR_UNSPECIFIED(&six))
    return AF_INET6;
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::string> AdvertisedAddress(const std::string& given, const Address& bound) {
  if (Trim(given).empty()) {
    const std::optional<int> family = WildcardFamily(bound.host);
    if (!family) return bound.ToString();
    // Not the host's name, which in a container means nothing to other machines.
    for (const InterfaceAddress& own : OutwardAddresses()) {
      // The IPv6 wildcard takes both families.
      if (family == AF_INET6 || !IsIpv6(own.ip)) return Address{own.ip, bound.port}.ToString();
    }
    return Address{"127.0.0.1", bound.port}.ToString();
  }
  std::optional<Address> address = ParseAddress(given);
  if (!address) return absl::InvalidArgumentError("cannot advertise: " + BadAddress(given));
  if (WildcardFamily(address->host)) {
    return absl::InvalidArgumentError("cannot advertise " + address->ToString() +
                                      ": give a name or address at which workers reach this host");
  }
  if (address->port == 0) address->port = bound.port;
  return address->ToString();
}

}  // namespace gradcoord::server
