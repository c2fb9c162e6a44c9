#include "listen.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <climits>
#include <string>
#include <system_error>
#include <utility>

#include "gradcoord/core/network.h"
#include "gradcoord/core/socket_address.h"
#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

// Connections leave this many descriptors to the rest of the process.
constexpr rlim_t kSpareDescriptors = 16;
constexpr int kRetryMs = 100;
constexpr std::chrono::minutes kWarningInterval(1);

std::string WhyNotBound(int error) {
  if (error == EADDRINUSE) return "the port is already in use; choose another, or 0 for any";
  if (error == EADDRNOTAVAIL) return "it is not an address of this machine";
  return std::generic_category().message(error);
}

// Whether it stands for every address of a machine.
bool IsWildcard(const std::string& host) {
  const std::optional<SocketAddress> ip = SocketAddress::Parse(host);
  return ip && (IpOf(*ip->get()) == "0.0.0.0" || IpOf(*ip->get()) == "::");
}

void SetOption(int fd, int level, int name, int value) {
  setsockopt(fd, level, name, &value, sizeof value);
}

// Fills in a `port` of 0. On failure the socket is not open, and errno says why.
Descriptor ListenOn(const std::string& ip, int& port) {
  SocketAddress local = SocketAddress::Parse(ip, port).value_or(SocketAddress());
  Descriptor own(socket(local.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!own.is_open()) return own;
  SetOption(own.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (local.storage.ss_family == AF_INET6) SetOption(own.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // A whole job connects at once, so ask for the longest queue that the kernel allows.
  if (bind(own.get(), local.get(), local.size) != 0 || listen(own.get(), INT_MAX) != 0 ||
      getsockname(own.get(), local.get(), &local.size) != 0) {
    return Descriptor(-1);
  }
  port = ntohs(local.storage.ss_family == AF_INET6
                   ? reinterpret_cast<sockaddr_in6*>(local.get())->sin6_port
                   : reinterpret_cast<sockaddr_in*>(local.get())->sin_port);
  return own;
}

// The kernel hands out the lowest free number, so a high one means that few are left.
bool IsSpare(int fd) {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
         static_cast<rlim_t>(fd) + kSpareDescriptors >= limit.rlim_cur;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Bind(const std::string& verb,
                                                         const std::string& text) {
  const std::optional<Address> address = ParseAddress(text);
  if (!address) return absl::InvalidArgumentError("cannot " + verb + ": " + BadAddress(text));
  const auto fail = [&](const std::string& why) {
    return absl::UnavailableError("cannot " + verb + " on " + address->ToString() + ": " + why);
  };
  const auto [ips, error] = LookUpHost(address->host);
  if (error != 0) return fail(std::string("the host is unknown (") + gai_strerror(error) + ")");
  std::unique_ptr<Listener> listener(new Listener(*address));
  if (!listener->stop_.is_open()) return fail(WhyNotBound(errno));
  for (const std::string& ip : ips) {
    if (Descriptor own = ListenOn(ip, listener->address_.port); own.is_open()) {
      listener->sockets_.push_back(std::move(own));
    } else if (errno == EADDRINUSE) {
      // One address is enough: workers could reach the other listener.
      return fail(WhyNotBound(errno));
    }
  }
  if (listener->sockets_.empty()) return fail(WhyNotBound(errno));
  return listener;
}

Listener::Listener(Address address)
    : address_(std::move(address)), stop_(eventfd(0, EFD_CLOEXEC)) {}

Listener::~Listener() { eventfd_write(stop_.get(), 1); }

absl::StatusOr<std::string> Listener::Advertised(const std::string& given) const {
  if (Trim(given).empty()) {
    if (!IsWildcard(address_.host)) return address_.ToString();
    // Not the host's name, which in a container means nothing to other machines.
    for (const InterfaceAddress& own : OutwardAddresses()) {
      // The IPv6 wildcard takes both families.
      if (IsIpv6(address_.host) || !IsIpv6(own.ip))
        return Address{own.ip, address_.port}.ToString();
    }
    return Address{"127.0.0.1", address_.port}.ToString();
  }
  std::optional<Address> chosen = ParseAddress(given);
  if (!chosen) return absl::InvalidArgumentError("cannot advertise: " + BadAddress(given));
  if (IsWildcard(chosen->host)) {
    return absl::InvalidArgumentError("cannot advertise " + chosen->ToString() +
                                      ": give a name or address at which workers reach this host");
  }
  if (chosen->port == 0) chosen->port = address_.port;
  return chosen->ToString();
}

void Listener::Start(const Handler& handler) {
  thread_ = std::jthread(&Listener::Run, this, handler);
}

void Listener::Run(const Handler& handler) {
  std::chrono::steady_clock::time_point next_warning;
  const auto warn = [&](int error) {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_warning) return;
    next_warning = now + kWarningInterval;
    spdlog::warn("cannot accept connections: " + std::generic_category().message(error) +
                 (error == EMFILE ? ". Each rank needs one; raise `ulimit -n`." : "."));
  };

  std::vector<pollfd> watched = {{stop_.get(), POLLIN}};
  for (const Descriptor& own : sockets_) watched.push_back({own.get(), POLLIN});
  while (watched[0].revents == 0) {
    if (poll(watched.data(), watched.size(), -1) <= 0) continue;
    for (size_t i = 1; i < watched.size(); ++i) {
      if (watched[i].revents == 0) continue;
      const int fd = accept4(watched[i].fd, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
      if (fd >= 0 && IsSpare(fd)) {
        warn(EMFILE);
        close(fd);
      } else if (fd >= 0) {
        SetOption(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        handler(watched[i].fd, fd);
      } else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
        warn(errno);
        poll(watched.data(), 1, kRetryMs);
      }
    }
  }
}

}  // namespace gradcoord::server
