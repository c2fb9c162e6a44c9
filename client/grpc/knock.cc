#include "knock.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>

#include "gradcoord/core/socket_address.h"

namespace gradcoord::client {
namespace {

constexpr std::chrono::milliseconds kSilenceBeforeKnock(250);
// The kernel would send its SYN again after this, so a new try loses nothing.
constexpr std::chrono::seconds kKnockPatience(1);

}  // namespace

Knock::Finding Knock::Poll(const Address& ip) {
  const auto now = std::chrono::steady_clock::now();
  if (!socket_) {
    if (now - since_ < kSilenceBeforeKnock) return Finding::kNone;
    since_ = now;
    const SocketAddress peer = SocketAddress::Parse(ip.host, ip.port).value_or(SocketAddress());
    socket_.emplace(socket(peer.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (connect(socket_->get(), peer.get(), peer.size) == 0 || errno != EINPROGRESS) {
      return Finding::kHost;
    }
  }
  // The dial meets any error too, and can say more about it.
  pollfd outcome = {.fd = socket_->get(), .events = POLLOUT};
  if (poll(&outcome, 1, 0) > 0) return Finding::kHost;
  return now - since_ < kKnockPatience ? Finding::kNone : Finding::kNoHost;
}

}  // namespace gradcoord::client
