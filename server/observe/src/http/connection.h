#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

struct ssl_ctx_st;
struct ssl_st;

namespace gradcoord::observe {

// One request and its response on a non-blocking socket, which it does not own. Each has a deadline
// for the whole of it, so a peer gains nothing by trickling. It lives on the stack of that
// request's thread. http.cc says why cpp-httplib does not do this.
class Connection {
 public:
  // Of the request line and headers. It has room for the longest token, in base 64.
  static constexpr size_t kHeadBytes = 32 << 10;

  explicit Connection(int socket);
  ~Connection();

  // The request up to its blank line, or the first kHeadBytes of a longer one. Nothing if the peer
  // closed or was too slow. With a `tls_context`, a peer may start with a TLS handshake.
  std::optional<std::string> ReadHead(ssl_ctx_st* tls_context);

  // Sends all of it if the peer keeps up, and waits briefly for the peer to close.
  void Finish(std::string_view response);

  // Null if it is not encrypted.
  const ssl_st* tls() const { return tls_; }

 private:
  // Each returns how many bytes it moved; 0 or less ends the connection.
  long Read(char* data, size_t size);
  long Write(std::string_view data);

  // After a call that moved nothing: waits until it is worth repeating, or returns false.
  bool AwaitRetry(long result, short event);
  bool Await(short event) const;

  const int socket_;
  std::chrono::steady_clock::time_point deadline_;
  ssl_st* tls_ = nullptr;  // Owned.
};

}  // namespace gradcoord::observe
