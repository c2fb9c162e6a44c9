#include "advertise.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <array>
#include <memory>
#include <optional>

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

// Not the host's name, which in a container means nothing to other machines.
std::optional<std::string> FirstInterface(int family) {
  ifaddrs* found = nullptr;
  if (getifaddrs(&found) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> entries(found, freeifaddrs);
  for (const ifaddrs* entry = found; entry != nullptr; entry = entry->ifa_next) {
    const bool usable = (entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING;
    if (!usable || entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
    const void* ip = &reinterpret_cast<const sockaddr_in*>(entry->ifa_addr)->sin_addr;
    if (family == AF_INET6) {
      const in6_addr* six = &reinterpret_cast<const sockaddr_in6*>(entry->ifa_addr)->sin6_addr;
      if (IN6_IS_ADDR_LINKLOCAL(six)) continue;
      ip = six;
    }
    std::array<char, INET6_ADDRSTRLEN> text{};
    return inet_ntop(family, ip, text.data(), text.size());
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::string> AdvertisedAddress(const std::string& given, const Address& bound) {
  if (Trim(given).empty()) {
    const std::optional<int> family = WildcardFamily(bound.host);
    if (!family) return bound.ToString();
    // The IPv6 wildcard takes both families.
    std::optional<std::string> host = FirstInterface(AF_INET);
    if (!host && family == AF_INET6) host = FirstInterface(AF_INET6);
    return Address{host.value_or("127.0.0.1"), bound.port}.ToString();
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
