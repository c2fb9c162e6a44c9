#include "handshake.h"

#include <netdb.h>
#include <openssl/err.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "gradcoord/credentials/pem.h"

namespace gradcoord::client {
namespace {

// A worker without TLS only wonders whether it is wanted, so it gives up sooner.
constexpr std::chrono::seconds kLimit(3);
constexpr std::chrono::seconds kPlainLimit(1);

constexpr std::array<unsigned char, 3> kHttp2 = {2, 'h', '2'};

int StartConnecting(const Address& ip) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(ip.host.c_str(), std::to_string(ip.port).c_str(), &hints, &found) != 0) return -1;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> entries(found, freeaddrinfo);
  const int fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (fd < 0 || connect(fd, found->ai_addr, found->ai_addrlen) == 0 || errno == EINPROGRESS) {
    return fd;
  }
  close(fd);
  return -1;
}

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

// OpenSSL works on memory, because its own writes to a socket could raise SIGPIPE.
struct Handshake::Connection {
  ~Connection() {
    if (fd >= 0) close(fd);
  }

  int fd = -1;
  credentials::Owned<SSL_CTX, SSL_CTX_free> context{SSL_CTX_new(TLS_client_method())};
  credentials::Owned<SSL, SSL_free> tls{SSL_new(context.get())};
  std::optional<char> first_byte;
};

Handshake::Handshake(const Address& ip, std::string name, const Secrets& secrets)
    : name_(std::move(name)),
      ca_(secrets.ca),
      deadline_(std::chrono::steady_clock::now() + (secrets.tls() ? kLimit : kPlainLimit)),
      connection_(std::make_unique<Connection>()) {
  SSL* tls = connection_->tls.get();
  if (tls == nullptr || (connection_->fd = StartConnecting(ip)) < 0) {
    connection_.reset();
    return;
  }
  SSL_set_bio(tls, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  SSL_ctrl(tls, SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name, name_.data());
  SSL_set_alpn_protos(tls, kHttp2.data(), kHttp2.size());
  SSL_set_connect_state(tls);
}

Handshake::~Handshake() = default;

bool Handshake::Poll() {
  if (!connection_) return true;
  ERR_clear_error();
  const bool ended = Exchange();
  ERR_clear_error();
  if (ended) finding_ = Judge();
  if (ended || std::chrono::steady_clock::now() > deadline_) connection_.reset();
  return !connection_;
}

// Returns whether there is no more to learn.
bool Handshake::Exchange() {
  SSL* tls = connection_->tls.get();
  std::array<char, 16384> buffer;
  const ssize_t got = recv(connection_->fd, buffer.data(), buffer.size(), 0);
  if (got == 0 || (got < 0 && !WouldBlock())) return true;
  if (got > 0) {
    if (!connection_->first_byte) connection_->first_byte = buffer[0];
    BIO_write(SSL_get_rbio(tls), buffer.data(), static_cast<int>(got));
  }
  if (SSL_get_error(tls, SSL_do_handshake(tls)) != SSL_ERROR_WANT_READ) return true;

  char* unsent = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(SSL_get_wbio(tls), &unsent));
  if (size == 0) return false;
  // After a failure, what the other side sent before it is still to be read.
  const ssize_t sent = send(connection_->fd, unsent, std::min(size, buffer.size()), MSG_NOSIGNAL);
  if (sent > 0) BIO_read(SSL_get_wbio(tls), buffer.data(), static_cast<int>(sent));
  return false;
}

std::optional<Trouble> Handshake::Judge() const {
  const std::optional<char> first = connection_->first_byte;
  if (!first) return std::nullopt;
  const bool speaks_tls = *first == SSL3_RT_HANDSHAKE || *first == SSL3_RT_ALERT;
  if (ca_.empty()) {
    if (!speaks_tls) return std::nullopt;
    return Trouble{"it wants TLS", "Give the CA that signed its certificate in GRADCOORD_TLS_CA."};
  }
  if (!speaks_tls) {
    return Trouble{"it does not use TLS",
                   "Start it with --tls-cert and --tls-key, or leave GRADCOORD_TLS_CA unset."};
  }
  const credentials::Certificates chain = credentials::ShownBy(*connection_->tls);
  const auto authorities = credentials::ParseCertificates({"", ca_});
  if (chain.empty() || !authorities.ok()) return std::nullopt;
  const credentials::Trust trust(*authorities, credentials::Trust::Peer::kServer);
  if (const absl::Status status = trust.Check(chain); !status.ok()) {
    return Trouble{"its certificate " + std::string{status.message()},
                   "Check it, and the CA in GRADCOORD_TLS_CA."};
  }
  if (const absl::Status status = credentials::CheckHost(*chain[0], name_); !status.ok()) {
    return Trouble{"its certificate " + std::string{status.message()},
                   "Use a name that it has, in the address or in GRADCOORD_TLS_SERVER_NAME."};
  }
  return std::nullopt;
}

}  // namespace gradcoord::client
