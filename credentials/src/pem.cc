#include "gradcoord/credentials/pem.h"

#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <array>
#include <ctime>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "gradcoord/core/text.h"

namespace gradcoord::credentials {
namespace {

using Bio = Owned<BIO, BIO_free_all>;

// OpenSSL keeps errors by thread, and gRPC would take a stale one for its own.
struct ErrorScope {
  ErrorScope() { ERR_clear_error(); }
  ~ErrorScope() { ERR_clear_error(); }
};

// Without this, OpenSSL asks for a password at the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

// Holds `text` with plain line ends and no indents, which OpenSSL does not forgive.
Bio Reader(const std::string& text) {
  Bio bio(BIO_new(BIO_s_mem()));
  BIO_set_mem_eof_return(bio.get(), 0);
  for (const auto line : absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipWhitespace())) {
    BIO_puts(bio.get(), absl::StrCat(absl::StripAsciiWhitespace(line), "\n").c_str());
  }
  return bio;
}

template <typename Write>
std::string Written(const Write& write) {
  const Bio bio(BIO_new(BIO_s_mem()));
  write(bio.get());
  char* data = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(bio.get(), &data));
  return size == 0 ? std::string{} : std::string(data, size);
}

std::string QuoteName(const X509_NAME* name) {
  return Quote(Written([&](BIO* bio) {
    X509_NAME_print_ex(bio, name, 0, XN_FLAG_RFC2253 & ~ASN1_STRFLGS_ESC_MSB);
  }));
}

std::string FormatTime(const ASN1_TIME* time) {
  return Written([&](BIO* bio) { ASN1_TIME_print_ex(bio, time, ASN1_DTFLGS_ISO8601); });
}

// The host names and IP addresses that a certificate is for.
std::vector<std::string> HostsOf(const X509& certificate) {
  const Owned<GENERAL_NAMES, GENERAL_NAMES_free> names(static_cast<GENERAL_NAMES*>(
      X509_get_ext_d2i(&certificate, NID_subject_alt_name, nullptr, nullptr)));
  std::vector<std::string> hosts;
  for (int i = 0; i < sk_GENERAL_NAME_num(names.get()); ++i) {
    int type = 0;
    const void* value = GENERAL_NAME_get0_value(sk_GENERAL_NAME_value(names.get(), i), &type);
    if (type != GEN_DNS && type != GEN_IPADD) continue;
    const unsigned char* data = ASN1_STRING_get0_data(static_cast<const ASN1_STRING*>(value));
    const int size = ASN1_STRING_length(static_cast<const ASN1_STRING*>(value));
    if (type == GEN_DNS) {
      hosts.emplace_back(data, data + size);
    } else if (std::array<char, INET6_ADDRSTRLEN> ip{}; size == 4 || size == 16) {
      hosts.emplace_back(inet_ntop(size == 4 ? AF_INET : AF_INET6, data, ip.data(), ip.size()));
    }
  }
  return hosts;
}

absl::Status Refuse(const std::string& why) { return absl::UnauthenticatedError(why); }

void FreeStack(STACK_OF(X509) * stack) { sk_X509_free(stack); }

}  // namespace

absl::StatusOr<Certificates> ParseCertificates(const File& file) {
  const ErrorScope errors;
  const Bio bio = Reader(file.text);
  Certificates certificates;
  while (X509* next = PEM_read_bio_X509(bio.get(), nullptr, NoPassword, nullptr)) {
    certificates.emplace_back(next);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    return file.Error("has a certificate that is damaged or cut short");
  }
  if (certificates.empty()) {
    return file.Error("is not a PEM certificate: it has no line -----BEGIN CERTIFICATE-----");
  }
  return certificates;
}

absl::StatusOr<KeyPair> ParseKeyPair(const File& certificate, const File& key) {
  absl::StatusOr<Certificates> chain = ParseCertificates(certificate);
  if (!chain.ok()) return chain.status();
  const ErrorScope errors;
  KeyPair pair{*std::move(chain)};
  pair.key.reset(PEM_read_bio_PrivateKey(Reader(key.text).get(), nullptr, NoPassword, nullptr));
  if (!pair.key) {
    return key.Error(key.text.find("ENCRYPTED") != std::string::npos
                         ? "has a password; remove it with `openssl pkey`"
                         : "is not a PEM private key, or is cut short");
  }
  if (X509_check_private_key(pair.chain[0].get(), pair.key.get()) != 1) {
    return key.Error("does not match " + certificate.name);
  }
  const Owned<SSL_CTX, SSL_CTX_free> context(SSL_CTX_new(TLS_method()));
  const Owned<SSL, SSL_free> trial(SSL_new(context.get()));
  if (!trial || !Show(pair, *trial)) {
    const char* reason = ERR_reason_error_string(ERR_peek_last_error());
    return certificate.Error(std::string{"is refused by OpenSSL: "} +
                             (reason != nullptr ? reason : "no reason given"));
  }
  return pair;
}

bool Show(const KeyPair& pair, SSL& connection) {
  const Owned<STACK_OF(X509), FreeStack> issuers(sk_X509_new_null());
  for (size_t i = 1; i < pair.chain.size(); ++i) sk_X509_push(issuers.get(), pair.chain[i].get());
  return SSL_use_cert_and_key(&connection, pair.chain[0].get(), pair.key.get(), issuers.get(), 1) ==
         1;
}

std::string ToPem(const X509& certificate) {
  return Written([&](BIO* bio) { PEM_write_bio_X509(bio, &certificate); });
}

std::string ToPem(const Certificates& certificates) {
  std::string pem;
  for (const auto& certificate : certificates) pem += ToPem(*certificate);
  return pem;
}

std::string ToPem(const EVP_PKEY& key) {
  return Written([&](BIO* bio) {
    PEM_write_bio_PrivateKey(bio, &key, nullptr, nullptr, 0, nullptr, nullptr);
  });
}

std::string SubjectOf(const X509& certificate) {
  return QuoteName(X509_get_subject_name(&certificate));
}

absl::Status CheckDates(const X509& certificate) {
  const ASN1_TIME* start = X509_get0_notBefore(&certificate);
  const ASN1_TIME* end = X509_get0_notAfter(&certificate);
  if (X509_cmp_current_time(end) < 0) return Refuse("expired on " + FormatTime(end));
  if (X509_cmp_current_time(start) > 0) return Refuse("is not valid until " + FormatTime(start));
  return absl::OkStatus();
}

Trust::Trust(const Certificates& authorities, Peer peer) : store_(X509_STORE_new()), peer_(peer) {
  for (const auto& authority : authorities) X509_STORE_add_cert(store_.get(), authority.get());
  // gRPC checks a server's chain up to a root, and this must find the same faults.
  if (peer == Peer::kClient) X509_STORE_set_flags(store_.get(), X509_V_FLAG_PARTIAL_CHAIN);
}

absl::Status Trust::Check(const Certificates& chain) const {
  if (chain.empty()) return Refuse("is missing");
  const ErrorScope errors;
  const Owned<STACK_OF(X509), FreeStack> shown(sk_X509_new_null());
  for (const auto& certificate : chain) sk_X509_push(shown.get(), certificate.get());
  const Owned<X509_STORE_CTX, X509_STORE_CTX_free> context(X509_STORE_CTX_new());
  const bool client = peer_ == Peer::kClient;
  if (X509_STORE_CTX_init(context.get(), store_.get(), chain[0].get(), shown.get()) != 1 ||
      X509_STORE_CTX_set_default(context.get(), client ? "ssl_client" : "ssl_server") != 1) {
    return Refuse("could not be checked");
  }
  // 112 bits: no SHA-1, and no RSA key under 2,048 bits.
  X509_VERIFY_PARAM_set_auth_level(X509_STORE_CTX_get0_param(context.get()), 2);
  if (X509_verify_cert(context.get()) == 1) return absl::OkStatus();

  const std::string subject = SubjectOf(*chain[0]) + " ";
  const X509* culprit = X509_STORE_CTX_get_current_cert(context.get());
  switch (const int error = X509_STORE_CTX_get_error(context.get())) {
    case X509_V_ERR_CERT_HAS_EXPIRED:
    case X509_V_ERR_CERT_NOT_YET_VALID: {
      const bool own = X509_STORE_CTX_get_error_depth(context.get()) == 0;
      const absl::Status dates = CheckDates(*culprit);
      return Refuse(absl::StrCat(subject,
                                 own ? "" : "is signed by " + SubjectOf(*culprit) + ", which ",
                                 dates.ok() ? "is out of date" : dates.message()));
    }
    case X509_V_ERR_INVALID_PURPOSE:
      return Refuse(subject + "is not for " +
                    (client ? "clients (clientAuth)" : "servers (serverAuth)"));
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT:
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY:
    case X509_V_ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE:
    case X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT:
    case X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN:
    case X509_V_ERR_CERT_SIGNATURE_FAILURE:
      return Refuse(subject + "is not trusted: its issuer " +
                    QuoteName(X509_get_issuer_name(chain[0].get())) + " does not lead to the " +
                    (client ? "coordinator's client CA" : "CA that was given"));
    default:
      return Refuse(subject + "is not trusted: " + X509_verify_cert_error_string(error));
  }
}

absl::Status CheckHost(X509& certificate, std::string_view name) {
  const ErrorScope errors;
  const std::string host{name.ends_with('.') ? name.substr(0, name.size() - 1) : name};
  const std::vector<std::string> hosts = HostsOf(certificate);
  // As gRPC does it.
  const unsigned flags = X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS |
                         (hosts.empty() ? 0 : X509_CHECK_FLAG_NEVER_CHECK_SUBJECT);
  int match = X509_check_ip_asc(&certificate, host.c_str(), 0);
  if (match == -2) match = X509_check_host(&certificate, host.data(), host.size(), flags, nullptr);
  if (match == 1) return absl::OkStatus();
  const std::string listed = absl::StrJoin(hosts, ", ");
  return Refuse("is for " + (hosts.empty() ? SubjectOf(certificate) : Printable(listed, 300)) +
                ", not for " + Quote(host));
}

Certificates ShownBy(const SSL& connection) {
  Certificates shown;
  X509* own = SSL_get1_peer_certificate(&connection);
  if (own == nullptr) return shown;
  shown.emplace_back(own);
  const STACK_OF(X509)* others = SSL_get_peer_cert_chain(&connection);
  for (int i = 0; i < sk_X509_num(others); ++i) {
    X509* other = sk_X509_value(others, i);
    if (X509_up_ref(other) == 1) shown.emplace_back(other);
  }
  return shown;
}

}  // namespace gradcoord::credentials
