#include "identity.h"

#include <netdb.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <functional>
#include <memory>
#include <random>
#include <string_view>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord::client {
namespace {

std::string HostName() {
  std::array<char, 256> name{};
  if (gethostname(name.data(), name.size() - 1) != 0 || name[0] == '\0') return "unknown";
  return Printable(name.data(), limits::kNameBytes);
}

// Containers on one machine share its boot id. Ranks pinned to different cores do not compete.
std::string MachineName() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  const size_t mask =
      std::hash<std::string_view>()({reinterpret_cast<const char*>(&cores), sizeof cores});
  return Printable(boot.empty() ? HostName() : boot, 128) + "/" + std::to_string(mask);
}

// Connecting a datagram socket picks a route and sends nothing.
std::string SourceOfRoute(const addrinfo& peer) {
  const int fd = socket(peer.ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (fd < 0) return "";
  sockaddr_storage storage{};
  auto* local = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof storage;
  std::array<char, NI_MAXHOST> host{};
  if (connect(fd, peer.ai_addr, peer.ai_addrlen) == 0 && getsockname(fd, local, &length) == 0) {
    getnameinfo(local, length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  }
  close(fd);
  return host.data();
}

}  // namespace

v1::Join MakeIdentity(const JobOptions& options) {
  std::random_device random;
  v1::Join join;
  join.set_job(options.job);
  if (options.max_workers == 0) {
    join.set_rank(options.rank);
    join.set_world_size(options.world_size);
  }
  join.set_min_workers(options.min_workers);
  join.set_max_workers(options.max_workers);
  join.set_incarnation(std::uniform_int_distribution<uint64_t>(1)(random));
  join.set_host(HostName());
  join.set_pid(getpid());
  join.set_machine(MachineName());
  return join;
}

std::string LocalAddress(const Address& peer) {
  // IPv4 first, so that ranks which reach one name agree on the family.
  for (const int family : {AF_INET, AF_INET6}) {
    addrinfo hints{};
    hints.ai_family = family;
    hints.ai_socktype = SOCK_DGRAM;
    addrinfo* found = nullptr;
    const std::string port = std::to_string(peer.port);
    if (getaddrinfo(peer.host.c_str(), port.c_str(), &hints, &found) != 0) continue;
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> entries(found, freeaddrinfo);
    if (std::string source = SourceOfRoute(*found); !source.empty()) return source;
  }
  return HostName();
}

}  // namespace gradcoord::client
