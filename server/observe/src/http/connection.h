#pragma once

#include <openssl/types.h>

#include <cstddef>
#include <functional>
#include <string>

// One request and its response, on the calling thread. cpp-httplib's own server does not do this.
// It cannot take HTTPS and a plain probe on one port. Its timeouts are for each read, and some
// releases put no limit on a request's size, so a peer with no token could hold a thread for ever
// or fill the coordinator's memory.
namespace gradcoord::observe {

// Of the request line and headers. It has room for the longest token, in base 64.
inline constexpr size_t kHeadBytes = 32 << 10;

// `head` reaches past the request's blank line, or else has at least kHeadBytes. `tls` is null if
// it was not encrypted.
using Responder = std::function<std::string(const std::string& head, const SSL* tls)>;

// `socket` is non-blocking, and stays open. With a `tls_context`, the peer may start with a TLS
// handshake. Request and response each have a deadline, so a peer gains nothing by trickling.
void ServeConnection(int socket, SSL_CTX* tls_context, const Responder& respond);

}  // namespace gradcoord::observe
