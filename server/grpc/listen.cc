#include "listen.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <system_error>

namespace gradcoord::server {
namespace {

// Returns errno, or 0.
int TryBind(const addrinfo& entry) {
  const int fd = socket(entry.ai_family, entry.ai_socktype | SOCK_CLOEXEC, entry.ai_protocol);
  if (fd < 0) return errno;
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  const int error = bind(fd, entry.ai_addr, entry.ai_addrlen) == 0 ? 0 : errno;
  close(fd);
  return error;
}

}  // namespace

std::optional<std::string> ProbeListen(const Address& address) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int error = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    return std::string("the host is unknown (") + gai_strerror(error) + ")";
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> entries(found, freeaddrinfo);

  int last_error = 0;
  bool bound = false;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    const int error = TryBind(*entry);
    // One of a name's addresses is enough to fail: workers could reach the other listener.
    if (error == EADDRINUSE) return "the port is already in use; choose another, or 0 for any";
    bound = bound || error == 0;
    if (error != 0) last_error = error;
  }
  if (bound) return std::nullopt;
  if (last_error == EADDRNOTAVAIL) return "it is not an address of this machine";
  return std::generic_category().message(last_error);
}

}  // namespace gradcoord::server
