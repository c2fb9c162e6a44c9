#pragma once

#include <atomic>
#include <cstdint>
#include <ctime>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

struct ssl_ctx_st;  // OpenSSL's SSL_CTX.
struct ssl_st;      // OpenSSL's SSL.

namespace gradcoord::credentials {
struct Certificates;
struct File;
struct KeyPair;
struct ScopedToken;
}  // namespace gradcoord::credentials

namespace gradcoord::access {

// Who may call a coordinator, as docs/guides/access.md describes. With nothing set, everyone may,
// unencrypted. An embedded coordinator takes the Gate as ServerOptions::gate.
struct Options {
  std::string token;  // Good for every job, beside those of the file.
  std::string token_file;

  // PEM files. The first two turn TLS on, and the third has callers show a certificate. A
  // certificate comes before its intermediates, and a key has no password. The CA file may hold
  // several. Revocation lists are not read.
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;

  // Without TLS, a server that wants tokens listens only on loopback, unless this is set.
  bool allow_plaintext_token = false;

  // For a coordinator that a rank hosts: the SHA-256, in hexadecimal, of more tokens for every job,
  // and a name for which to make a certificate in place of `tls_cert` and `tls_key`.
  std::vector<std::string> token_digests;
  std::string self_signed_name;

  bool tls() const { return !tls_cert.empty() || !self_signed_name.empty(); }
  bool wants_token() const {
    return !token.empty() || !token_file.empty() || !token_digests.empty();
  }
  bool authenticates() const { return wants_token() || !tls_client_ca.empty(); }
  // Whether callers on a network would have to send tokens in the clear, and nobody allowed that.
  bool needs_loopback() const { return wants_token() && !tls() && !allow_plaintext_token; }
};

class Watcher;

// What an admitted caller may do. Cheap to copy. A default one allows every job.
class Pass {
 public:
  bool all_jobs() const;
  bool Allows(std::string_view job) const;

  // OK, or PERMISSION_DENIED with the reason. It is the same whether or not the job exists.
  absl::Status Check(std::string_view job) const;

 private:
  friend class Gate;
  std::shared_ptr<const credentials::ScopedToken> rule_;  // With the digest as its token.
};

// The newest good ones. Each is null if the options ask for none.
struct TlsFiles {
  std::shared_ptr<const credentials::KeyPair> pair;
  std::shared_ptr<const credentials::Certificates> client_ca;

  bool operator==(const TlsFiles&) const = default;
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

  bool tls() const { return options_.tls(); }
  bool wants_token() const { return options_.wants_token(); }
  bool wants_certificate() const { return !options_.tls_client_ca.empty(); }

  // OK, or FAILED_PRECONDITION if no server with this gate may listen on the HOST:PORT.
  absl::Status CheckListening(const std::string& address) const;

  // Whether the newest certificate is for that host. False without TLS.
  bool IsCertifiedFor(std::string_view host) const;

  // A pass, or UNAUTHENTICATED with the reason. `authorization` is the header's value, "Bearer
  // TOKEN", or empty if there is none. It does not look at certificates.
  absl::StatusOr<Pass> Admit(std::string_view authorization) const;

  // If wants_certificate(): OK, or UNAUTHENTICATED with the reason. `chain` is the PEM that the
  // caller showed in its handshake, its own certificate first, or empty.
  absl::Status CheckCertificate(const std::string& chain) const;

  // Grows whenever the tokens change. Passes given before that should then be renewed.
  uint64_t generation() const { return generation_; }

  // The same token's pass by today's file, or UNAUTHENTICATED if it is no longer there.
  absl::StatusOr<Pass> Renew(const Pass& pass) const;

  TlsFiles tls_files() const;

  // For an HTTPS server, if tls(): each handshake shows the newest pair. A caller's certificate is
  // asked for only if there are no tokens, and is never required, so probes and browsers get in.
  // The gate must outlive `context`.
  void ServeTls(ssl_ctx_st& context) const;

  // For a request to that server, or with a null `connection` to a plain one. With tokens it is
  // Admit; with only a client CA it wants a certificate.
  absl::StatusOr<Pass> AdmitHttp(std::string_view authorization, const ssl_st* connection) const;

 private:
  explicit Gate(Options options);

  absl::Status Start(const Log& log);
  absl::Status LoadTokens(const credentials::File* file);
  absl::Status LoadPair(const credentials::File& certificate, const credentials::File& key);
  absl::Status LoadClientCa(const credentials::File& file);
  absl::StatusOr<Pass> Find(const std::string& digest, const char* refusal) const;

  Options options_;
  std::atomic<uint64_t> generation_ = 0;

  // For the next two. It is held through a check, and taken before `mutex_`, which handshakes need.
  mutable std::mutex passed_mutex_;
  // The digests of the chains that have passed in this second. A job's ranks tend to show one
  // certificate at one time, and checking it takes a millisecond.
  mutable std::set<std::string> passed_;
  mutable std::time_t second_ = 0;

  mutable std::mutex mutex_;            // For the next two.
  std::map<std::string, Pass> passes_;  // By digest.
  TlsFiles tls_files_;

  std::unique_ptr<Watcher> watcher_;  // Last, so that its thread stops first.
};

}  // namespace gradcoord::access
