#include "listen.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <climits>
#include <cstring>
#include <set>
#include <string>
#include <system_error>
#include <utility>

#include "log.h"

namespace gradcoord::server {
namespace {

// Connections leave this many descriptors to the rest of the process.
constexpr rlim_t kSpareDescriptors = 16;
constexpr int kRetryMs = 100;
constexpr std::chrono::minutes kWarningInterval(1);

absl::Status Failure(int error) {
  return absl::UnavailableError(error == EADDRINUSE
                                    ? "the port is already in use; choose another, or 0 for any"
                                : error == EADDRNOTAVAIL ? "it is not an address of this machine"
                                                         : std::generic_category().message(error));
}

void SetOption(int fd, int level, int name, int value) {
  setsockopt(fd, level, name, &value, sizeof value);
}

in_port_t& PortOf(sockaddr_storage& storage) {
  return storage.ss_family == AF_INET6 ? reinterpret_cast<sockaddr_in6&>(storage).sin6_port
                                       : reinterpret_cast<sockaddr_in&>(storage).sin_port;
}

// Returns the socket and fills in a `port` of 0, or returns minus errno.
int ListenOn(const addrinfo& entry, int& port) {
  const int fd = socket(entry.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (fd < 0) return -errno;
  SetOption(fd, SOL_SOCKET, SO_REUSEADDR, 1);
  if (entry.ai_family == AF_INET6) SetOption(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  sockaddr_storage storage{};
  std::memcpy(&storage, entry.ai_addr, entry.ai_addrlen);
  PortOf(storage) = htons(static_cast<in_port_t>(port));
  auto* local = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = entry.ai_addrlen;
  // A whole job connects at once, so ask for the longest queue that the kernel allows.
  if (bind(fd, local, length) != 0 || listen(fd, INT_MAX) != 0 ||
      getsockname(fd, local, &length) != 0) {
    const int error = errno;
    close(fd);
    return -error;
  }
  port = ntohs(PortOf(storage));
  return fd;
}

// The kernel hands out the lowest free number, so a high one means that few are left.
bool IsSpare(int fd) {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
         static_cast<rlim_t>(fd) + kSpareDescriptors >= limit.rlim_cur;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Bind(Address address) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(address.host.c_str(), nullptr, &hints, &found)) {
    return absl::UnavailableError(std::string("the host is unknown (") + gai_strerror(error) + ")");
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> entries(found, freeaddrinfo);
  std::unique_ptr<Listener> listener(new Listener(std::move(address)));
  if (listener->stop_ < 0) return Failure(errno);

  int last_error = 0;
  std::set<std::string> seen;  // A hosts file may repeat an address.
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    if (!seen.emplace(reinterpret_cast<char*>(entry->ai_addr), entry->ai_addrlen).second) continue;
    const int result = ListenOn(*entry, listener->address_.port);
    // One of a name's addresses is enough to fail: workers could reach the other listener.
    if (result == -EADDRINUSE) return Failure(EADDRINUSE);
    if (result < 0) {
      last_error = -result;
    } else {
      listener->sockets_.push_back(result);
    }
  }
  if (listener->sockets_.empty()) return Failure(last_error);
  return listener;
}

Listener::Listener(Address address)
    : address_(std::move(address)), stop_(eventfd(0, EFD_CLOEXEC)) {}

Listener::~Listener() {
  if (thread_.joinable()) {
    eventfd_write(stop_, 1);
    thread_.join();
  }
  for (const int fd : sockets_) close(fd);
  if (stop_ >= 0) close(stop_);
}

void Listener::Start(Handler handler) {
  thread_ = std::thread([this, handler = std::move(handler)] { Run(handler); });
}

void Listener::Run(const Handler& handler) {
  std::chrono::steady_clock::time_point next_warning;
  const auto warn = [&](int error) {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_warning) return;
    next_warning = now + kWarningInterval;
    Log(true, "cannot accept connections: " + std::generic_category().message(error) +
                  (error == EMFILE ? ". Each rank needs one; raise `ulimit -n`." : "."));
  };

  std::vector<pollfd> watched = {{stop_, POLLIN}};
  for (const int fd : sockets_) watched.push_back({fd, POLLIN});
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
