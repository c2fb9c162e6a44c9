#include "gradcoord/credentials/pem.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "gradcoord/core/text.h"
#include "written.h"

namespace gradcoord::credentials {
namespace {

// OpenSSL keeps errors by thread, and gRPC would take a stale one for its own.
struct ErrorScope {
  ErrorScope() { ERR_clear_error(); }
  ~ErrorScope() { ERR_clear_error(); }
};

// Without this, OpenSSL asks for a password at the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

// Gives back its line ends to a line that starts with a boundary. A CI variable, JSON or `echo`
// turns them into the two characters \n, into spaces, or into nothing.
std::string Unfold(absl::string_view line) {
  constexpr int kColumns = 64;
  std::string pem;
  bool boundary = false;
  for (const absl::string_view piece : absl::StrSplit(line, "-----")) {
    if (std::exchange(boundary, !boundary)) {
      absl::StrAppend(&pem, "-----", piece, "-----\n");
      continue;
    }
    std::string body = absl::StrReplaceAll(piece, {{"\\n", ""}, {"\\r", ""}});
    std::erase_if(body, [](char c) { return c == '\\' || absl::ascii_isspace(c); });
    if (body.empty()) continue;
    absl::StrAppend(&pem, absl::StrJoin(absl::StrSplit(body, absl::ByLength(kColumns)), "\n"),
                    "\n");
  }
  return pem;
}

// With plain line ends, and no indents or quotes, which OpenSSL does not forgive.
std::string Tidy(const std::string& text) {
  std::string pem;
  for (const auto whole : absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipWhitespace())) {
    const absl::string_view line = absl::StripAsciiWhitespace(whole);
    const absl::string_view bare = line.substr(line[0] == '"' || line[0] == '\'' ? 1 : 0);
    const bool boundary =
        absl::StartsWith(bare, "-----BEGIN") || absl::StartsWith(bare, "-----END");
    pem += boundary ? Unfold(bare) : absl::StrCat(line, "\n");
  }
  return pem;
}

// Such as JSON, or a line of an environment file. `pem` is tidy.
bool IsInsideOtherText(const std::string& pem) {
  return absl::StrContains(pem, "-----BEGIN") && !absl::StrContains("\n" + pem, "\n-----BEGIN");
}

constexpr char kInsideOtherText[] =
    "has other text before -----BEGIN on its line, as in JSON or a variable whose line ends were "
    "lost; save the PEM alone";

std::string QuoteName(const X509_NAME* name) {
  return Quote(Written([&](BIO* bio) {
    X509_NAME_print_ex(bio, name, 0, XN_FLAG_RFC2253 & ~ASN1_STRFLGS_ESC_MSB);
  }));
}

std::string SubjectOf(const X509* certificate) {
  return QuoteName(X509_get_subject_name(certificate));
}

std::string FormatTime(const ASN1_TIME* time) {
  return Written([&](BIO* bio) { ASN1_TIME_print_ex(bio, time, ASN1_DTFLGS_ISO8601); });
}

void FreeAll(STACK_OF(X509) * certificates) { sk_X509_pop_free(certificates, X509_free); }

}  // namespace

absl::StatusOr<Certificates> ParseCertificates(const File& file) {
  const ErrorScope errors;
  Certificates certificates = {Tidy(file.text), {sk_X509_new_null(), FreeAll}};
  if (IsInsideOtherText(certificates.pem)) return file.Error(kInsideOtherText);
  const Bio text(BIO_new_mem_buf(certificates.pem.c_str(), -1));
  while (X509* next = PEM_read_bio_X509(text.get(), nullptr, NoPassword, nullptr)) {
    sk_X509_push(certificates.all.get(), next);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    return file.Error("has a certificate that is damaged or cut short");
  }
  if (certificates.size() <= 0) {
    return file.Error("is not a PEM certificate: it has no line -----BEGIN CERTIFICATE-----");
  }
  return certificates;
}

absl::StatusOr<KeyPair> ParseKeyPair(const File& certificate, const File& key) {
  absl::StatusOr<Certificates> chain = ParseCertificates(certificate);
  if (!chain.ok()) return chain.status();
  const ErrorScope errors;
  KeyPair pair = {*std::move(chain), Tidy(key.text)};
  if (IsInsideOtherText(pair.key_pem)) return key.Error(kInsideOtherText);
  const Bio text(BIO_new_mem_buf(pair.key_pem.c_str(), -1));
  pair.key.reset(PEM_read_bio_PrivateKey(text.get(), nullptr, NoPassword, nullptr), EVP_PKEY_free);
  if (!pair.key) {
    return key.Error(key.text.find("ENCRYPTED") != std::string::npos
                         ? "has a password; remove it with `openssl pkey`"
                         : "is not a PEM private key, or is cut short");
  }
  if (X509_check_private_key(&pair.chain[0], pair.key.get()) != 1) {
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
  bool taken = SSL_use_cert_and_key(&connection, &pair.chain[0], pair.key.get(), nullptr, 1) == 1;
  for (int i = 1; taken && i < pair.chain.size(); ++i) {
    taken = SSL_add1_chain_cert(&connection, &pair.chain[i]) == 1;
  }
  return taken;
}

Chain ShownBy(const SSL& connection) {
  return {SSL_get0_peer_certificate(&connection), SSL_get_peer_cert_chain(&connection)};
}

std::optional<std::string> CheckDates(const X509& certificate) {
  const ASN1_TIME* start = X509_get0_notBefore(&certificate);
  const ASN1_TIME* end = X509_get0_notAfter(&certificate);
  if (X509_cmp_current_time(end) < 0) return "expired on " + FormatTime(end);
  if (X509_cmp_current_time(start) > 0) return "is not valid until " + FormatTime(start);
  return std::nullopt;
}

std::optional<std::string> CheckChain(Chain chain, const Certificates& authorities, Peer peer) {
  const ErrorScope errors;
  const bool client = peer == Peer::kClient;
  const Owned<X509_STORE_CTX, X509_STORE_CTX_free> context(X509_STORE_CTX_new());
  if (X509_STORE_CTX_init(context.get(), nullptr, chain.own, chain.others) != 1 ||
      X509_STORE_CTX_set_default(context.get(), client ? "ssl_client" : "ssl_server") != 1) {
    return "could not be checked";
  }
  X509_STORE_CTX_set0_trusted_stack(context.get(), authorities.all.get());
  // gRPC checks a server's chain up to a root, and this must find the same faults.
  if (client) X509_STORE_CTX_set_flags(context.get(), X509_V_FLAG_PARTIAL_CHAIN);
  // 112 bits: no SHA-1, and no RSA key under 2,048 bits.
  X509_VERIFY_PARAM_set_auth_level(X509_STORE_CTX_get0_param(context.get()), 2);
  if (X509_verify_cert(context.get()) == 1) return std::nullopt;

  const std::string subject = SubjectOf(chain.own) + " ";
  const int error = X509_STORE_CTX_get_error(context.get());
  if (error == X509_V_ERR_CERT_HAS_EXPIRED || error == X509_V_ERR_CERT_NOT_YET_VALID) {
    const X509* culprit = X509_STORE_CTX_get_current_cert(context.get());
    const bool own = X509_STORE_CTX_get_error_depth(context.get()) == 0;
    return subject + (own ? "" : "is signed by " + SubjectOf(culprit) + ", which ") +
           CheckDates(*culprit).value_or("is out of date");
  }
  if (error == X509_V_ERR_INVALID_PURPOSE) {
    return subject + "is not for " + (client ? "clients (clientAuth)" : "servers (serverAuth)");
  }
  return subject + "is not trusted: its issuer " + QuoteName(X509_get_issuer_name(chain.own)) +
         " gives no valid chain to the " +
         (client ? "coordinator's client CA" : "CA that was given") + " (" +
         X509_verify_cert_error_string(error) + ")";
}

std::optional<std::string> CheckHost(X509& certificate, std::string_view name) {
  const ErrorScope errors;
  const std::string host{name.ends_with('.') ? name.substr(0, name.size() - 1) : name};
  auto* const hosts =
      X509_get_ext(&certificate, X509_get_ext_by_NID(&certificate, NID_subject_alt_name, -1));
  // As gRPC does it.
  const unsigned flags = X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS |
                         (hosts == nullptr ? 0 : X509_CHECK_FLAG_NEVER_CHECK_SUBJECT);
  int match = X509_check_ip_asc(&certificate, host.c_str(), 0);
  if (match == -2) match = X509_check_host(&certificate, host.data(), host.size(), flags, nullptr);
  if (match == 1) return std::nullopt;
  const auto list = [&](BIO* bio) { X509V3_EXT_print(bio, hosts, 0, 0); };
  return "is for " + (hosts == nullptr ? SubjectOf(&certificate) : Printable(Written(list), 300)) +
         ", not for " + Quote(host);
}

}  // namespace gradcoord::credentials
