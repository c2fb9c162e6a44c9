#include "gradcoord/core/network.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <bit>
#include <fstream>
#include <memory>
#include <set>
#include <sstream>
#include <string_view>
#include <tuple>

#include "gradcoord/core/descriptor.h"
#include "gradcoord/core/socket_address.h"

namespace gradcoord {
namespace {

// How container engines, hypervisors and Kubernetes begin the names of their own interfaces. The
// kernel cannot tell us: a host's main interface may be a bridge too, and a pod's is a veth.
constexpr std::string_view kInternalNames[] = {
    "br-", "cali",  "cilium", "cni",          "docker", "flannel", "kube-", "lxc",
    "lxd", "incus", "podman", "nodelocaldns", "tunl",   "veth",    "virbr", "vboxnet"};

std::vector<unsigned char> Bytes(const sockaddr& address) {
  if (address.sa_family == AF_INET6) {
    const auto& bytes = reinterpret_cast<const sockaddr_in6&>(address).sin6_addr.s6_addr;
    return {std::begin(bytes), std::end(bytes)};
  }
  const in_addr& ip = reinterpret_cast<const sockaddr_in&>(address).sin_addr;
  const auto* bytes = reinterpret_cast<const unsigned char*>(&ip);
  return {bytes, bytes + sizeof ip};
}

// Their addresses have a zone, which means something only on this host.
bool HasZone(const std::string& ip) { return ip.find('%') != std::string::npos; }

std::set<std::string> InterfacesOfDefaultRoutes() {
  std::set<std::string> names;
  std::ifstream four("/proc/net/route");
  for (std::string line; std::getline(four, line);) {
    std::istringstream words(line);
    std::array<std::string, 8> fields;  // The interface comes first, and the mask last.
    for (std::string& field : fields) words >> field;
    if (fields.back() == "00000000") names.insert(fields.front());
  }
  std::ifstream six("/proc/net/ipv6_route");
  for (std::string line; std::getline(six, line);) {
    if (line.starts_with(std::string(32, '0') + " 00 ")) {
      names.insert(line.substr(line.rfind(' ') + 1));
    }
  }
  names.erase("lo");  // The kernel lists its routes that reject there.
  return names;
}

}  // namespace

bool InterfaceAddress::SubnetHas(const std::string& other_ip) const {
  const std::optional<SocketAddress> own = SocketAddress::Parse(ip);
  const std::optional<SocketAddress> other = SocketAddress::Parse(other_ip);
  if (!own || !other || own->storage.ss_family != other->storage.ss_family) return false;
  const std::vector<unsigned char> a = Bytes(*own->get());
  const std::vector<unsigned char> b = Bytes(*other->get());
  const auto [in_a, in_b] = std::ranges::mismatch(a, b);
  if (in_a == a.end()) return true;
  const auto difference = static_cast<unsigned char>(*in_a ^ *in_b);
  return 8 * (in_a - a.begin()) + std::countl_zero(difference) >= prefix_bits;
}

std::vector<InterfaceAddress> InterfaceAddresses() {
  ifaddrs* found = nullptr;
  if (getifaddrs(&found) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> entries(found, freeifaddrs);
  std::vector<InterfaceAddress> addresses;
  for (const ifaddrs* entry = found; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr == nullptr ? AF_UNSPEC : entry->ifa_addr->sa_family;
    if ((family != AF_INET && family != AF_INET6) || (entry->ifa_flags & IFF_UP) == 0) continue;
    InterfaceAddress address = {entry->ifa_name, IpOf(*entry->ifa_addr)};
    if (entry->ifa_netmask != nullptr) {
      for (const auto byte : Bytes(*entry->ifa_netmask)) address.prefix_bits += std::popcount(byte);
    }
    const auto is_named = [&](std::string_view name) {
      return address.interface.starts_with(name);
    };
    address.internal = (entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING ||
                       address.ip.starts_with("169.254.") ||
                       std::ranges::any_of(kInternalNames, is_named);
    addresses.push_back(std::move(address));
  }
  return addresses;
}

std::vector<InterfaceAddress> OutwardAddresses(const std::string& known) {
  std::vector<InterfaceAddress> addresses = InterfaceAddresses();
  std::erase_if(addresses, [&](const InterfaceAddress& address) {
    return IsLoopback(address.ip) || (HasZone(address.ip) && address.ip != known);
  });
  const std::set<std::string> defaults = InterfacesOfDefaultRoutes();
  for (InterfaceAddress& address : addresses) {
    // Whatever its name, such an interface leads out.
    if (defaults.contains(address.interface) && !address.ip.starts_with("169.254.")) {
      address.internal = false;
    }
  }
  std::ranges::stable_sort(addresses, {}, [&](const InterfaceAddress& address) {
    return std::tuple(address.ip != known, address.internal, !defaults.contains(address.interface));
  });
  return addresses;
}

std::string SourceOfRoute(const std::string& ip) {
  // Connecting a datagram socket only picks a route, so any port will do.
  const std::optional<SocketAddress> peer = SocketAddress::Parse(ip, 9);
  if (!peer) return "";
  const Descriptor probe(socket(peer->storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  SocketAddress source;
  const bool routed = connect(probe.get(), peer->get(), peer->size) == 0 &&
                      getsockname(probe.get(), source.get(), &source.size) == 0;
  return routed ? IpOf(*source.get()) : "";
}

bool IsLoopback(const std::string& ip) {
  const std::optional<SocketAddress> parsed = SocketAddress::Parse(ip);
  const std::string text = parsed ? IpOf(*parsed->get()) : "";
  return text.starts_with("127.") || text == "::1";
}

}  // namespace gradcoord
