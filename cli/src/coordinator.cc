#include "coordinator.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/resource.h>

#include <csignal>
#include <string>

#include "gradcoord/core/address.h"
#include "messages.h"

namespace gradcoord::cli {
namespace {

// Each worker takes a descriptor, and the usual soft limit is 1,024.
void RaiseDescriptorLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

bool IsLoopback(const addrinfo& entry) {
  if (entry.ai_family == AF_INET) {
    const in_addr& ip = reinterpret_cast<const sockaddr_in*>(entry.ai_addr)->sin_addr;
    return ntohl(ip.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  const in6_addr& ip = reinterpret_cast<const sockaddr_in6*>(entry.ai_addr)->sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&ip) ||
         (IN6_IS_ADDR_V4MAPPED(&ip) && ip.s6_addr[12] == IN_LOOPBACKNET);
}

bool IsLoopback(const std::string& address) {
  const std::string host = ParseAddress(address).value_or(Address()).host;
  const addrinfo hints = {.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
  addrinfo* entries = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &entries) != 0) return false;
  bool loopback = true;
  for (const addrinfo* entry = entries; entry != nullptr; entry = entry->ai_next) {
    loopback = loopback && IsLoopback(*entry);
  }
  freeaddrinfo(entries);
  return loopback;
}

}  // namespace

std::unique_ptr<server::Server> StartCoordinator(const CoordinatorOptions& options,
                                                 LogStyle style) {
  SetUpLogging(options.log_level, style);
  RaiseDescriptorLimit();
  std::signal(SIGPIPE, SIG_IGN);  // Jobs carry on when the log's reader goes away.
  auto server = server::Server::Start(options.listen, options.config);
  if (!server.ok()) {
    Fail(server.status());
    return nullptr;
  }
  if (const std::string& address = (*server)->address(); !IsLoopback(address)) {
    Say("warning: " + address +
        " is not a loopback address, and there is no authentication: whoever can reach it can "
        "join, read or disturb any job");
  }
  return *std::move(server);
}

}  // namespace gradcoord::cli
