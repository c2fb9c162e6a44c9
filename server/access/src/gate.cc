#include "gradcoord/access/gate.h"

#include <algorithm>
#include <ctime>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "gradcoord/core/address.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/files.h"
#include "gradcoord/core/network.h"
#include "gradcoord/core/socket_address.h"
#include "gradcoord/core/text.h"
#include "gradcoord/credentials/digest.h"
#include "gradcoord/credentials/pem.h"
#include "gradcoord/credentials/token_file.h"
#include "watcher.h"

namespace gradcoord::access {
namespace {

using credentials::CheckDates, credentials::File, credentials::ScopedToken;

// Tokens are found by their digests. No caller knows the salt, so the time that a search takes says
// nothing of any token.
std::string Salted(const std::string& sha256) {
  // Never freed: a server may outlive main.
  static const auto& salt = *new std::string(RandomHex() + RandomHex());
  return credentials::Sha256Hex(salt + sha256);
}

std::string Digest(std::string_view text) { return Salted(credentials::Sha256Hex(text)); }

absl::Status CheckClient(credentials::Chain chain, const credentials::Certificates& ca) {
  if (chain.own == nullptr) return absl::UnauthenticatedError("it has no client certificate");
  const auto problem = CheckChain(chain, ca, credentials::Peer::kClient);
  return problem ? absl::UnauthenticatedError("its client certificate " + *problem)
                 : absl::OkStatus();
}

}  // namespace

bool Pass::all_jobs() const { return !rule_ || rule_->jobs.empty(); }

bool Pass::Allows(std::string_view job) const { return !rule_ || rule_->Allows(job); }

absl::Status Pass::Check(std::string_view job) const {
  if (Allows(job)) return absl::OkStatus();
  return absl::PermissionDeniedError("its token is not for job " + Quote(job));
}

absl::StatusOr<std::shared_ptr<Gate>> Gate::Open(const Options& options, Log log) {
  std::shared_ptr<Gate> gate(new Gate(options));
  if (!log) log = [](bool, const std::string&) {};
  if (absl::Status status = gate->Start(log); !status.ok()) return status;
  return gate;
}

Gate::Gate(Options options) : options_(std::move(options)) {}

Gate::~Gate() = default;

absl::Status Gate::Start(const Log& log) {
  options_.token = Trim(options_.token);
  if (auto problem = CheckToken(options_.token)) return absl::InvalidArgumentError(*problem);
  if (options_.tls_cert.empty() != options_.tls_key.empty()) {
    return absl::InvalidArgumentError("TLS needs both a certificate and its key");
  }
  if (wants_certificate() && !tls()) {
    return absl::InvalidArgumentError("a client CA needs TLS: give a certificate and its key");
  }
  watcher_ = std::make_unique<Watcher>(log);
  absl::Status status =
      options_.token_file.empty()
          ? LoadTokens(nullptr)
          : watcher_->Add({{"token file", options_.token_file}}, "tokens",
                          [this](const auto& files) { return LoadTokens(&files[0]); });
  if (!options_.self_signed_name.empty()) {
    auto pair = credentials::MakeSelfSigned(options_.self_signed_name);
    if (!pair.ok()) return pair.status();
    tls_files_.pair = std::make_shared<credentials::KeyPair>(*std::move(pair));
  } else if (tls()) {
    status.Update(watcher_->Add(
        {{"TLS certificate", options_.tls_cert}, {"TLS key", options_.tls_key}},
        "certificate and key", [this](const auto& files) { return LoadPair(files[0], files[1]); }));
  }
  if (wants_certificate()) {
    status.Update(watcher_->Add({{"client CA", options_.tls_client_ca}}, "client CA",
                                [this](const auto& files) { return LoadClientCa(files[0]); }));
  }
  if (!status.ok()) return status;
  watcher_->Start([this, log, told = std::optional<std::string>()]() mutable {
    const auto problem = tls() ? CheckDates(tls_files().pair->chain[0]) : std::nullopt;
    if (std::exchange(told, problem) == problem || !problem) return;
    log(true, "the TLS certificate " + *problem + ", so no worker can connect; renew it");
  });
  return status;
}

// `file` is null if there is none.
absl::Status Gate::LoadTokens(const File* file) {
  auto tokens = file ? credentials::ParseTokens(*file) : std::vector<ScopedToken>();
  if (!tokens.ok()) return tokens.status();
  // Last, so that it is good for every job even if the file lists it too.
  if (!options_.token.empty()) tokens->push_back({options_.token});
  for (ScopedToken& rule : *tokens) rule.token = Digest(rule.token);
  for (const std::string& digest : options_.token_digests) tokens->push_back({Salted(digest)});
  std::map<std::string, Pass> passes;
  for (const ScopedToken& rule : *tokens) {
    passes[rule.token].rule_ = std::make_shared<ScopedToken>(rule);
  }
  const std::lock_guard lock(mutex_);
  passes_.swap(passes);
  ++generation_;
  return absl::OkStatus();
}

absl::Status Gate::LoadPair(const File& certificate, const File& key) {
  absl::StatusOr<credentials::KeyPair> pair = credentials::ParseKeyPair(certificate, key);
  if (!pair.ok()) return pair.status();
  if (const auto problem = CheckDates(pair->chain[0])) return certificate.Error(*problem);
  const std::lock_guard lock(mutex_);
  tls_files_.pair = std::make_shared<credentials::KeyPair>(*std::move(pair));
  return absl::OkStatus();
}

absl::Status Gate::LoadClientCa(const File& file) {
  absl::StatusOr<credentials::Certificates> ca = credentials::ParseCertificates(file);
  if (!ca.ok()) return ca.status();
  // One in date is enough.
  std::optional<std::string> problem = CheckDates((*ca)[0]);
  for (int i = 1; problem && i < ca->size(); ++i) problem = CheckDates((*ca)[i]);
  if (problem) return file.Error(*problem);
  const std::scoped_lock lock(passed_mutex_, mutex_);
  tls_files_.client_ca = std::make_shared<credentials::Certificates>(*std::move(ca));
  passed_.clear();
  return absl::OkStatus();
}

absl::Status Gate::CheckListening(const std::string& address) const {
  const std::optional<Address> parsed = ParseAddress(address);
  // An address that is malformed or unknown cannot be bound, which gives a better message.
  if (!options_.needs_loopback() || !parsed ||
      std::ranges::all_of(LookUpHost(parsed->host).ips, IsLoopback)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      parsed->ToString() +
      " is not a loopback address, and there is no TLS: tokens would cross the network "
      "unencrypted. Give --tls-cert and --tls-key, or --allow-plaintext-token to accept that.");
}

bool Gate::IsCertifiedFor(std::string_view host) const {
  return tls() && !credentials::CheckHost(tls_files().pair->chain[0], host);
}

absl::StatusOr<Pass> Gate::Find(const std::string& digest, const char* refusal) const {
  const std::lock_guard lock(mutex_);
  const auto found = passes_.find(digest);
  if (found == passes_.end()) return absl::UnauthenticatedError(refusal);
  return found->second;
}

absl::StatusOr<Pass> Gate::Admit(std::string_view authorization) const {
  if (!wants_token()) return Pass();
  if (Trim(authorization).empty()) return absl::UnauthenticatedError("it has no token");
  const std::string scheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(std::string(authorization), scheme)) {
    return absl::UnauthenticatedError(
        "its token is wrong: the header must be `authorization: Bearer TOKEN`");
  }
  return Find(Digest(Trim(authorization.substr(scheme.size()))), "its token is wrong");
}

absl::StatusOr<Pass> Gate::Renew(const Pass& pass) const {
  if (!wants_token()) return Pass();
  return Find(pass.rule_ ? pass.rule_->token : "", "its token has been revoked");
}

absl::Status Gate::CheckCertificate(const std::string& chain) const {
  const std::string digest = Digest(chain);
  const std::lock_guard lock(passed_mutex_);
  if (const std::time_t now = std::time(nullptr); std::exchange(second_, now) != now) {
    passed_.clear();
  }
  if (passed_.contains(digest)) return absl::OkStatus();
  if (chain.empty()) return CheckClient({}, *tls_files().client_ca);
  const auto shown = credentials::ParseCertificates({"its client certificate", chain});
  if (!shown.ok()) return absl::UnauthenticatedError(shown.status().message());
  absl::Status status = CheckClient({&(*shown)[0], shown->all.get()}, *tls_files().client_ca);
  if (status.ok()) passed_.insert(digest);
  return status;
}

TlsFiles Gate::tls_files() const {
  const std::lock_guard lock(mutex_);
  return tls_files_;
}

void Gate::ServeTls(SSL_CTX& context) const {
  SSL_CTX_set_min_proto_version(&context, TLS1_2_VERSION);
  const auto show = [](SSL* connection, void* gate) {
    return credentials::Show(*static_cast<Gate*>(gate)->tls_files().pair, *connection) ? 1 : 0;
  };
  SSL_CTX_set_cert_cb(&context, show, const_cast<Gate*>(this));
  // A resumed session would not show the caller's chain again.
  SSL_CTX_set_session_cache_mode(&context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_options(&context, SSL_OP_NO_TICKET);
  SSL_CTX_set_num_tickets(&context, 0);
  if (wants_certificate() && !wants_token()) {
    // AdmitHttp judges it, and can say why not.
    SSL_CTX_set_verify(&context, SSL_VERIFY_PEER, [](int, X509_STORE_CTX*) { return 1; });
  }
}

absl::StatusOr<Pass> Gate::AdmitHttp(std::string_view authorization, const SSL* connection) const {
  if (wants_certificate() && !wants_token()) {
    const auto shown = connection ? credentials::ShownBy(*connection) : credentials::Chain{};
    absl::Status status = CheckClient(shown, *tls_files().client_ca);
    if (!status.ok()) return status;
  }
  return Admit(authorization);
}

}  // namespace gradcoord::access
