#include "gradcoord/core/socket_address.h"

#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

namespace gradcoord {

std::optional<SocketAddress> SocketAddress::Parse(const std::string& ip, int port) {
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
  addrinfo* found = nullptr;
  if (getaddrinfo(ip.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) return {};
  SocketAddress address = {.size = found->ai_addrlen};
  std::memcpy(&address.storage, found->ai_addr, address.size);
  freeaddrinfo(found);
  return address;
}

std::string IpOf(const sockaddr& address) {
  const socklen_t size = address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(&address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string_view ip = text.data();
  constexpr std::string_view kMapped = "::ffff:";
  const bool mapped = ip.starts_with(kMapped) && ip.find('.') != std::string_view::npos;
  return std::string(ip.substr(mapped ? kMapped.size() : 0));
}

HostLookup LookUpHost(const std::string& host) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found)) return {.error = error};
  std::vector<std::string> ips;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    const std::string ip = IpOf(*entry->ai_addr);
    if (std::ranges::count(ips, ip) == 0) ips.push_back(ip);
  }
  freeaddrinfo(found);
  return {ips};
}

}  // namespace gradcoord
