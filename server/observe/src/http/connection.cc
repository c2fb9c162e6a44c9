#include "http/connection.h"

#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <memory>

#include "absl/strings/match.h"

namespace gradcoord::observe {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kRequestTimeout(10);
constexpr std::chrono::seconds kResponseTimeout(30);
constexpr std::chrono::seconds kLinger(1);
constexpr char kTlsHandshake = 0x16;

bool Await(int socket, short event, Clock::time_point deadline) {
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (left.count() <= 0) return false;
    pollfd watched = {socket, event};
    const int ready = poll(&watched, 1, static_cast<int>(left.count()));
    if (ready >= 0 || errno != EINTR) return ready > 0;
  }
}

}  // namespace

void ServeConnection(int socket, SSL_CTX* tls_context, const Responder& respond) {
  Clock::time_point deadline = Clock::now() + kRequestTimeout;
  std::array<char, 4096> buffer;
  if (!Await(socket, POLLIN, deadline) || recv(socket, buffer.data(), 1, MSG_PEEK) != 1) return;
  // OpenSSL's streams read and write alike, with TLS or without.
  std::unique_ptr<BIO, decltype(&BIO_free_all)> stream(BIO_new_socket(socket, BIO_NOCLOSE),
                                                       BIO_free_all);
  if (stream == nullptr) return;
  SSL* tls = nullptr;
  if (buffer[0] == kTlsHandshake) {
    if (tls_context == nullptr) return;
    stream.reset(BIO_push(BIO_new_ssl(tls_context, /*client=*/0), stream.release()));
    BIO_get_ssl(stream.get(), &tls);
  }
  // After a call that moved nothing: waits until it is worth repeating, or returns false.
  const auto await_retry = [&] {
    return BIO_should_retry(stream.get()) &&
           Await(socket, BIO_should_write(stream.get()) ? POLLOUT : POLLIN, deadline);
  };

  std::string head;
  while (head.size() < kHeadBytes && !absl::StrContains(head, "\n\r\n") &&
         !absl::StrContains(head, "\n\n")) {
    const int size = BIO_read(stream.get(), buffer.data(), buffer.size());
    if (size <= 0 && !await_retry()) return;
    if (size > 0) head.append(buffer.data(), size);
  }

  const std::string response = respond(head, tls);
  deadline = Clock::now() + kResponseTimeout;
  for (std::string_view rest = response; !rest.empty();) {
    const int size = BIO_write(stream.get(), rest.data(), std::min<size_t>(rest.size(), 1 << 20));
    if (size <= 0 && !await_retry()) return;
    if (size > 0) rest.remove_prefix(size);
  }

  if (tls != nullptr) SSL_shutdown(tls);
  // Closing with input unread would reset the connection, and the peer could lose the response.
  shutdown(socket, SHUT_WR);
  deadline = Clock::now() + kLinger;
  while (Await(socket, POLLIN, deadline) && recv(socket, buffer.data(), buffer.size(), 0) > 0)
    continue;
}

}  // namespace gradcoord::observe
