#include "handshake.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>

#include <array>
#include <csignal>
#include <tuple>

#include "gradcoord/core/socket_address.h"
#include "gradcoord/credentials/pem.h"

namespace gradcoord::client {
namespace {

// A worker without TLS only wonders whether it is wanted, so it gives up sooner.
constexpr std::chrono::seconds kLimit(3);
constexpr std::chrono::seconds kPlainLimit(1);

constexpr std::array<unsigned char, 3> kHttp2 = {2, 'h', '2'};

// The socket's first write waits for the connection, or fails.
Descriptor StartConnecting(const Address& ip) {
  const SocketAddress peer = SocketAddress::Parse(ip.host, ip.port).value_or(SocketAddress());
  Descriptor own(socket(peer.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  std::ignore = connect(own.get(), peer.get(), peer.size);
  fcntl(own.get(), F_SETFL, 0);
  return own;
}

// `ca` is empty if this side has no TLS.
std::optional<Trouble> Examine(int socket, std::string name, const std::string& ca) {
  // OpenSSL's writes could raise SIGPIPE, and the program's own signals are not for this thread.
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);

  const credentials::Owned<SSL_CTX, SSL_CTX_free> context(SSL_CTX_new(TLS_client_method()));
  const credentials::Owned<SSL, SSL_free> tls(SSL_new(context.get()));
  if (!tls) return std::nullopt;
  SSL_ctrl(tls.get(), SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name, name.data());
  SSL_set_alpn_protos(tls.get(), kHttp2.data(), kHttp2.size());
  // With nothing to read from, OpenSSL says hello and returns, and leaves the reply to be seen.
  SSL_set_bio(tls.get(), BIO_new(BIO_s_mem()), BIO_new_socket(socket, BIO_NOCLOSE));
  SSL_connect(tls.get());
  char first = 0;
  if (recv(socket, &first, 1, MSG_PEEK) != 1) return std::nullopt;
  const bool speaks_tls = first == SSL3_RT_HANDSHAKE || first == SSL3_RT_ALERT;
  if (ca.empty()) {
    if (!speaks_tls) return std::nullopt;
    return Trouble{"it wants TLS", "Give the CA that signed its certificate in GRADCOORD_TLS_CA."};
  }
  if (!speaks_tls) {
    return Trouble{"it does not use TLS",
                   "Start it with --tls-cert and --tls-key, or leave GRADCOORD_TLS_CA unset."};
  }

  SSL_set_rfd(tls.get(), socket);
  SSL_connect(tls.get());
  const credentials::Chain shown = credentials::ShownBy(*tls);
  const auto authorities = credentials::ParseCertificates({"", ca});
  if (shown.own == nullptr || !authorities.ok()) return std::nullopt;
  if (const auto problem = CheckChain(shown, *authorities, credentials::Peer::kServer)) {
    return Trouble{"its certificate " + *problem, "Check it, and the CA in GRADCOORD_TLS_CA."};
  }
  if (const auto problem = credentials::CheckHost(*shown.own, name)) {
    return Trouble{"its certificate " + *problem,
                   "Use a name that it has, in the address or in GRADCOORD_TLS_SERVER_NAME."};
  }
  return std::nullopt;
}

}  // namespace

Handshake::Handshake(const Address& ip, const std::string& name, const Secrets& secrets)
    : deadline_(std::chrono::steady_clock::now() + (secrets.tls() ? kLimit : kPlainLimit)),
      socket_(StartConnecting(ip)),
      finding_(std::async(std::launch::async, Examine, socket_.get(), name, secrets.ca)) {}

// This ends whatever the thread waits for, even the connection.
Handshake::~Handshake() { shutdown(socket_.get(), SHUT_RDWR); }

bool Handshake::Poll(std::optional<Trouble>& finding) {
  const bool ready = finding_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  if (ready) finding = finding_.get();
  return ready || std::chrono::steady_clock::now() > deadline_;
}

}  // namespace gradcoord::client
