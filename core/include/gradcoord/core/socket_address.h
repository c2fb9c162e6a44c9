#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <vector>

// From text to the kernel's addresses, and back. These are plain values, for any thread.
namespace gradcoord {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  // Nothing unless `ip` is numeric.
  static std::optional<SocketAddress> Parse(const std::string& ip, int port = 0);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
};

// Each address has one spelling: "127.1" and "::ffff:127.0.0.1" both come out as "127.0.0.1".
std::string IpOf(const sockaddr& address);

struct HostLookup {
  std::vector<std::string> ips;  // Each once, even if a hosts file repeats it.
  int error = 0;                 // getaddrinfo's.
};

// Asks the system's resolver, which may take seconds.
HostLookup LookUpHost(const std::string& host);

}  // namespace gradcoord
