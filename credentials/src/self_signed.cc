#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include "gradcoord/credentials/pem.h"
#include "written.h"

namespace gradcoord::credentials {
namespace {

bool Sign(X509* certificate, const std::string& name, EVP_PKEY* key) {
  const Owned<X509_NAME, X509_NAME_free> subject(X509_NAME_new());
  const Owned<X509_EXTENSION, X509_EXTENSION_free> host(
      X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name, ("DNS:" + name).c_str()));
  const auto* common = reinterpret_cast<const unsigned char*>(name.c_str());
  // It lasts as long as its process, so its dates suit any host's clock.
  return subject && host &&
         X509_NAME_add_entry_by_txt(subject.get(), "CN", MBSTRING_UTF8, common, -1, -1, 0) == 1 &&
         X509_set_version(certificate, X509_VERSION_3) == 1 &&
         ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) == 1 &&
         ASN1_TIME_set_string_X509(X509_getm_notBefore(certificate), "19700101000000Z") == 1 &&
         ASN1_TIME_set_string_X509(X509_getm_notAfter(certificate), "99991231235959Z") == 1 &&
         X509_set_subject_name(certificate, subject.get()) == 1 &&
         X509_set_issuer_name(certificate, subject.get()) == 1 &&
         X509_add_ext(certificate, host.get(), -1) == 1 && X509_set_pubkey(certificate, key) == 1 &&
         X509_sign(certificate, key, EVP_sha256()) > 0;
}

}  // namespace

absl::StatusOr<KeyPair> MakeSelfSigned(const std::string& name) {
  const Owned<EVP_PKEY, EVP_PKEY_free> key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"));
  const Owned<X509, X509_free> certificate(X509_new());
  if (!key || !certificate || !Sign(certificate.get(), name, key.get())) {
    ERR_clear_error();
    return absl::InternalError("OpenSSL could not make a key and a certificate");
  }
  const auto write_certificate = [&](BIO* bio) { PEM_write_bio_X509(bio, certificate.get()); };
  const auto write_key = [&](BIO* bio) {
    PEM_write_bio_PrivateKey(bio, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  };
  return ParseKeyPair({"the new certificate", Written(write_certificate)},
                      {"the new key", Written(write_key)});
}

}  // namespace gradcoord::credentials
