#include "run/master_port.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <random>
#include <string>

#include "gradcoord/core/files.h"

namespace gradcoord::cli {
namespace {

// Below torch's default of 29500, and below the ports that the kernel gives to connections, one of
// which could take it while the script is still importing.
constexpr int kFirstPort = 20000;
constexpr int kPorts = 9000;

// On failure it is not open, and errno says why.
template <typename Address>
Descriptor Bind(int family, const Address& address) {
  Descriptor bound(socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const auto* name = reinterpret_cast<const sockaddr*>(&address);
  if (bound.is_open() && bind(bound.get(), name, sizeof address) != 0) bound.Close();
  return bound;
}

bool IsFree(int port) {
  const in_port_t number = htons(static_cast<in_port_t>(port));
  if (!Bind(AF_INET, sockaddr_in{.sin_family = AF_INET, .sin_port = number}).is_open())
    return false;
  // A host may have no IPv6.
  return Bind(AF_INET6, sockaddr_in6{.sin6_family = AF_INET6, .sin6_port = number}).is_open() ||
         errno != EADDRINUSE;
}

}  // namespace

absl::StatusOr<MasterPort> ClaimMasterPort() {
  // A run that starts again seldom gets the same port, which stragglers may still be dialling.
  const auto start = static_cast<int>(std::random_device()() % kPorts);
  for (int tried = 0; tried < kPorts; ++tried) {
    const int port = kFirstPort + (start + tried) % kPorts;
    // Holding the port itself would keep the script from it. An abstract name has the same scope,
    // the network namespace, and goes with the process.
    sockaddr_un name = {.sun_family = AF_UNIX};
    ("gradcoord-port-" + std::to_string(port)).copy(name.sun_path + 1, sizeof name.sun_path - 1);
    Descriptor claim = Bind(AF_UNIX, name);
    if (claim.is_open() && IsFree(port)) return MasterPort{port, std::move(claim)};
  }
  return absl::UnavailableError("cannot find a port for MASTER_PORT: " + LastError().message());
}

}  // namespace gradcoord::cli
