#include "http/connection.h"

#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace gradcoord::observe {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kRequestTimeout(10);
constexpr std::chrono::seconds kResponseTimeout(30);
constexpr std::chrono::seconds kLinger(1);
constexpr char kTlsHandshake = 0x16;

// Where the first blank line ends. It may lack its carriage return, if only to be refused.
size_t EndOfHead(const std::string& text) {
  const size_t strict = text.find("\n\r\n");
  const size_t bare = text.find("\n\n");
  if (strict < bare) return strict + 3;
  return bare == std::string::npos ? bare : bare + 2;
}

}  // namespace

Connection::Connection(int socket) : socket_(socket), deadline_(Clock::now() + kRequestTimeout) {}

Connection::~Connection() { SSL_free(tls_); }

std::optional<std::string> Connection::ReadHead(SSL_CTX* tls_context) {
  char first = 0;
  if (!Await(POLLIN) || recv(socket_, &first, 1, MSG_PEEK) != 1) return std::nullopt;
  if (first == kTlsHandshake) {
    if (tls_context == nullptr) return std::nullopt;
    tls_ = SSL_new(tls_context);
    if (tls_ == nullptr || SSL_set_fd(tls_, socket_) != 1) return std::nullopt;
    SSL_set_accept_state(tls_);
  }
  std::string head;
  std::array<char, 4096> buffer;
  while (head.size() < kHeadBytes) {
    const long size = Read(buffer.data(), std::min(buffer.size(), kHeadBytes - head.size()));
    if (size <= 0) return std::nullopt;
    head.append(buffer.data(), size);
    if (const size_t end = EndOfHead(head); end != std::string::npos) return head.substr(0, end);
  }
  return head;
}

void Connection::Finish(std::string_view response) {
  deadline_ = Clock::now() + kResponseTimeout;
  while (!response.empty()) {
    const long size = Write(response);
    if (size <= 0) return;
    response.remove_prefix(size);
  }
  if (tls_ != nullptr) SSL_shutdown(tls_);
  // Closing with input unread would reset the connection, and the peer could lose the response.
  shutdown(socket_, SHUT_WR);
  deadline_ = Clock::now() + kLinger;
  std::array<char, 4096> unread;
  while (Await(POLLIN) && recv(socket_, unread.data(), unread.size(), 0) > 0) continue;
}

long Connection::Read(char* data, size_t size) {
  while (true) {
    const long result = tls_ != nullptr ? SSL_read(tls_, data, static_cast<int>(size))
                                        : recv(socket_, data, size, 0);
    if (result > 0 || !AwaitRetry(result, POLLIN)) return result;
  }
}

long Connection::Write(std::string_view data) {
  const size_t size = std::min<size_t>(data.size(), 1 << 20);
  while (true) {
    const long result = tls_ != nullptr ? SSL_write(tls_, data.data(), static_cast<int>(size))
                                        : send(socket_, data.data(), size, MSG_NOSIGNAL);
    if (result > 0 || !AwaitRetry(result, POLLOUT)) return result;
  }
}

bool Connection::AwaitRetry(long result, short event) {
  if (tls_ == nullptr) return result < 0 && (errno == EAGAIN || errno == EINTR) && Await(event);
  const int error = SSL_get_error(tls_, static_cast<int>(result));
  return (error == SSL_ERROR_WANT_READ && Await(POLLIN)) ||
         (error == SSL_ERROR_WANT_WRITE && Await(POLLOUT));
}

bool Connection::Await(short event) const {
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - Clock::now());
    if (left.count() <= 0) return false;
    pollfd watched = {socket_, event};
    const int ready = poll(&watched, 1, static_cast<int>(left.count()));
    if (ready >= 0 || errno != EINTR) return ready > 0;
  }
}

}  // namespace gradcoord::observe
