#include "secrets.h"

#include <algorithm>

#include "gradcoord/core/address.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/network.h"
#include "gradcoord/core/text.h"
#include "gradcoord/credentials/pem.h"
#include "gradcoord/credentials/token_file.h"

namespace gradcoord::client {
namespace {

using credentials::ReadFile;

absl::Status ReadTls(const TlsOptions& tls, Secrets& secrets) {
  const std::string name{Trim(tls.server_name)};
  if (tls.ca_file.empty() && tls.ca_pem.empty()) {
    if (tls.cert_file.empty() && tls.key_file.empty() && name.empty()) return absl::OkStatus();
    return absl::InvalidArgumentError("TLS needs the coordinator's CA; set GRADCOORD_TLS_CA");
  }
  if (tls.cert_file.empty() != tls.key_file.empty()) {
    return absl::InvalidArgumentError(
        "a client certificate and its key go together; set GRADCOORD_TLS_CERT and "
        "GRADCOORD_TLS_KEY");
  }
  if (!name.empty() &&
      (std::count(name.begin(), name.end(), ':') == 1 || !ParseAddress("[" + name + "]:1"))) {
    return absl::InvalidArgumentError("the TLS server name " + Quote(name) +
                                      " is not a host name or an IP address, with no port");
  }
  secrets.server_name = name;

  const auto ca = tls.ca_pem.empty() ? ReadFile("TLS CA", tls.ca_file)
                                     : credentials::File{"the TLS CA", tls.ca_pem};
  if (!ca.ok()) return ca.status();
  const auto authorities = credentials::ParseCertificates(*ca);
  if (!authorities.ok()) return authorities.status();
  secrets.ca = authorities->pem;
  if (tls.cert_file.empty()) return absl::OkStatus();

  const auto certificate = ReadFile("TLS certificate", tls.cert_file);
  if (!certificate.ok()) return certificate.status();
  const auto key = ReadFile("TLS key", tls.key_file);
  if (!key.ok()) return key.status();
  const auto pair = credentials::ParseKeyPair(*certificate, *key);
  if (!pair.ok()) return pair.status();
  secrets.chain = pair->chain.pem;
  secrets.key = pair->key_pem;
  return absl::OkStatus();
}

}  // namespace

bool Secrets::WithholdsToken(const std::string& ip) const {
  // The kernel takes a wildcard for loopback.
  const bool local = IsLoopback(ip) || ip == "0.0.0.0" || ip == "::";
  return !token.empty() && !tls() && !local && !allow_plaintext_token;
}

absl::StatusOr<Secrets> ReadSecrets(const JobOptions& options) {
  Secrets secrets{.token = std::string{Trim(options.token)},
                  .allow_plaintext_token = options.allow_plaintext_token};
  if (auto problem = CheckToken(secrets.token)) return absl::InvalidArgumentError(*problem);
  if (secrets.token.empty() && !options.token_file.empty()) {
    const auto file = ReadFile("token file", options.token_file);
    if (!file.ok()) return file.status();
    const auto tokens = credentials::ParseTokens(*file);
    if (!tokens.ok()) return tokens.status();
    secrets.token = tokens->front().token;  // So workers can be given the coordinator's own file.
  }
  if (absl::Status status = ReadTls(options.tls, secrets); !status.ok()) return status;
  return secrets;
}

}  // namespace gradcoord::client
