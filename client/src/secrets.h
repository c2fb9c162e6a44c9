#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/client/options.h"

namespace gradcoord::client {

// What a worker presents and trusts, as its files stood at one moment.
struct Secrets {
  std::string token;
  std::string ca;  // PEM, as are the next two. Empty without TLS.
  std::string chain;
  std::string key;
  std::string server_name;
  bool allow_plaintext_token = false;

  bool tls() const { return !ca.empty(); }
  // Whether there is a token that must not go to `ip`, since it would cross a network unencrypted.
  // The call is then made without it, which a coordinator that wants none accepts.
  bool WithholdsToken(const std::string& ip) const;

  bool operator==(const Secrets&) const = default;
};

// The error is only a cause, with no kind.
absl::StatusOr<Secrets> ReadSecrets(const JobOptions& options);

// As CheckOptions, and returns what that reads.
absl::StatusOr<Secrets> CheckToJoin(const JobOptions& options);

}  // namespace gradcoord::client
