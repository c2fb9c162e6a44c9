#pragma once

#include <string>

namespace gradcoord::access {

// Who may call a coordinator. With nothing set, everyone may, unencrypted. See docs/access.md.
struct Options {
  std::string token;  // Good for every job, beside those of the file.
  std::string token_file;

  // PEM files. The first two turn TLS on, and the third has callers show a certificate.
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;

  bool authenticates() const {
    return !token.empty() || !token_file.empty() || !tls_client_ca.empty();
  }
};

}  // namespace gradcoord::access
