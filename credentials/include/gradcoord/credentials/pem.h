#pragma once

#include <openssl/ssl.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "gradcoord/credentials/file.h"

// Certificates and keys, and words for what is wrong with them. OpenSSL does the parsing and
// the checks; gRPC alone would report each of these faults as a failed handshake. Any thread may
// call the functions. The values never change, so threads may share them.
namespace gradcoord::credentials {

template <typename T, void (*Free)(T*)>
struct Freer {
  void operator()(T* object) const { Free(object); }
};
// An OpenSSL object.
template <typename T, void (*Free)(T*)>
using Owned = std::unique_ptr<T, Freer<T, Free>>;

// At least one.
struct Certificates {
  std::string pem;  // The file's text, in a form that gRPC can read.
  std::shared_ptr<STACK_OF(X509)> all;

  int size() const { return sk_X509_num(all.get()); }
  X509& operator[](int i) const { return *sk_X509_value(all.get(), i); }
};

struct KeyPair {
  Certificates chain;  // The key's own first.
  std::string key_pem;
  std::shared_ptr<EVP_PKEY> key;
};

// What a peer showed. It owns nothing.
struct Chain {
  X509* own;  // Null if it showed none.
  STACK_OF(X509) * others;
};

enum class Peer { kServer, kClient };

absl::StatusOr<Certificates> ParseCertificates(const File& file);

// Fails unless the two match and OpenSSL would serve them. Dates are not looked at.
absl::StatusOr<KeyPair> ParseKeyPair(const File& certificate, const File& key);

// A new key, and a certificate for the host `name` that is its own CA. The key never leaves memory.
absl::StatusOr<KeyPair> MakeSelfSigned(const std::string& name);

// Has a connection show `pair`.
bool Show(const KeyPair& pair, SSL& connection);

Chain ShownBy(const SSL& connection);

// Each of these says what is wrong, in words that follow "its certificate", or nothing.
std::optional<std::string> CheckDates(const X509& certificate);
std::optional<std::string> CheckChain(Chain chain, const Certificates& authorities, Peer peer);
std::optional<std::string> CheckHost(X509& certificate, std::string_view name);

}  // namespace gradcoord::credentials
