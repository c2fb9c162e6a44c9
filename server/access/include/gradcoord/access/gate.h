#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "gradcoord/access/options.h"

struct ssl_ctx_st;  // OpenSSL's SSL_CTX.
struct ssl_st;      // OpenSSL's SSL.

namespace gradcoord::access {

struct TokenRule;

// What an admitted caller may do. Cheap to copy. A default one allows every job.
class Pass {
 public:
  bool all_jobs() const;
  bool Allows(std::string_view job) const;

  // OK, or PERMISSION_DENIED with the reason. It is the same whether or not the job exists.
  absl::Status Check(std::string_view job) const;

 private:
  friend class Gate;
  std::shared_ptr<const TokenRule> rule_;
};

// A certificate chain and its key, as PEM. They match.
struct Identity {
  std::string chain;
  std::string key;
};

// Decides who is let in. A thread of its own reads the files again as they change, so no call
// touches the disk. Thread-safe. Reasons speak of the caller ("its token is wrong"), and never
// quote a token. The gRPC and HTTP servers share one, and the last to let go of it destroys it.
class Gate {
 public:
  // Called on the gate's thread.
  using Log = std::function<void(bool warning, const std::string& text)>;

  // Fails, with the cause, on options that do not go together or a file that cannot be used.
  static absl::StatusOr<std::shared_ptr<Gate>> Open(const Options& options, Log log = {});
  ~Gate();

  bool tls() const;
  bool wants_token() const;
  bool wants_certificate() const;

  // A pass, or UNAUTHENTICATED with the reason. `authorization` is the header's value, "Bearer
  // TOKEN", or empty if there is none. It does not look at certificates.
  absl::StatusOr<Pass> Admit(std::string_view authorization) const;

  // OK, or UNAUTHENTICATED with the reason. `chain` is the PEM that the caller showed in its
  // handshake, its own certificate first, or empty.
  absl::Status CheckCertificate(std::string_view chain) const;

  // Grows whenever the tokens change. Passes given before that should then be renewed.
  uint64_t generation() const;

  // The same token's pass by today's file, or UNAUTHENTICATED if it is no longer there.
  absl::StatusOr<Pass> Renew(const Pass& pass) const;

  // The newest good pair; null without TLS.
  std::shared_ptr<const Identity> identity() const;

  // The newest good client CA, as PEM; null without one.
  std::shared_ptr<const std::string> client_ca() const;

  // For an HTTPS server, if tls(): each handshake shows the newest pair. A caller's certificate is
  // asked for only if there are no tokens, and is never required, so probes and browsers get in.
  // The gate must outlive `context`.
  void ServeTls(ssl_ctx_st& context) const;

  // For a request to that server, or with a null `connection` to a plain one. With tokens it is
  // Admit; with only a client CA it wants a certificate.
  absl::StatusOr<Pass> AdmitHttp(std::string_view authorization, const ssl_st* connection) const;

 private:
  class Impl;
  explicit Gate(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradcoord::access
