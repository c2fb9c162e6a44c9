#pragma once

#include <openssl/ssl.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/credentials/file.h"

// Certificates and keys, and words for what is wrong with them. OpenSSL does the parsing and
// the checks; gRPC alone would report each of these faults as a failed handshake. Any thread may
// call the functions.
namespace gradcoord::credentials {

template <typename T, void (*Free)(T*)>
struct Freer {
  void operator()(T* object) const { Free(object); }
};
// An OpenSSL object.
template <typename T, void (*Free)(T*)>
using Owned = std::unique_ptr<T, Freer<T, Free>>;

using Certificates = std::vector<Owned<X509, X509_free>>;

struct KeyPair {
  Certificates chain;  // The key's own first.
  Owned<EVP_PKEY, EVP_PKEY_free> key;
};

// At least one.
absl::StatusOr<Certificates> ParseCertificates(const File& file);

// Fails unless the two match and OpenSSL would serve them. Dates are not looked at.
absl::StatusOr<KeyPair> ParseKeyPair(const File& certificate, const File& key);

// Has a connection show `pair`.
bool Show(const KeyPair& pair, SSL& connection);

std::string ToPem(const X509& certificate);
std::string ToPem(const Certificates& certificates);
std::string ToPem(const EVP_PKEY& key);

// `"CN=worker"`.
std::string SubjectOf(const X509& certificate);

// OK, or "expired on 2030-01-31 12:00:00Z", or "is not valid until" such a time.
absl::Status CheckDates(const X509& certificate);

// The authorities that one side trusts. It never changes, so threads may share it.
class Trust {
 public:
  enum class Peer { kServer, kClient };

  Trust(const Certificates& authorities, Peer peer);

  // OK, or why `chain` is no good, to follow the words "its certificate".
  absl::Status Check(const Certificates& chain) const;

 private:
  Owned<X509_STORE, X509_STORE_free> store_;
  Peer peer_;
};

// OK, or why `certificate` is not for the host or IP address `name`, in the same form.
absl::Status CheckHost(X509& certificate, std::string_view name);

// What the other side showed in the handshake, its own first.
Certificates ShownBy(const SSL& connection);

}  // namespace gradcoord::credentials
