#include "gradcoord/access/gate.h"

#include <openssl/evp.h>
#include <strings.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <ctime>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "gradcoord/core/text.h"
#include "gradcoord/core/token.h"
#include "gradcoord/credentials/pem.h"
#include "gradcoord/credentials/token_file.h"
#include "watcher.h"

namespace gradcoord::access {

// Digests are compared, so the time that a check takes depends on neither a token nor its length.
struct TokenRule {
  std::string digest;
  credentials::JobScope jobs;
};

namespace {

using credentials::File;
using credentials::Trust;
using Rules = std::vector<std::shared_ptr<const TokenRule>>;

std::string Digest(std::string_view text) {
  std::string digest(32, '\0');
  if (EVP_Digest(text.data(), text.size(), reinterpret_cast<unsigned char*>(digest.data()), nullptr,
                 EVP_sha256(), nullptr) != 1) {
    std::abort();  // Else every token would be equal.
  }
  return digest;
}

// A value that one thread replaces while others use the old one.
template <typename T>
class Latest {
 public:
  std::shared_ptr<const T> Get() const {
    const std::lock_guard lock(mutex_);
    return value_;
  }
  void Set(T value) {
    std::shared_ptr<const T> next = std::make_shared<const T>(std::move(value));
    const std::lock_guard lock(mutex_);
    value_.swap(next);
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const T> value_;
};

struct ServedPair {
  credentials::KeyPair pair;
  Identity pem;
};

// A job's ranks tend to show one certificate at one time, and checking it takes a millisecond.
class RecentChains {
 public:
  // What it knew is forgotten when the second or the CA changes.
  bool Has(const std::string& digest, std::time_t now, const std::shared_ptr<const Trust>& trust) {
    const std::lock_guard lock(mutex_);
    return now == second_ && trust == trust_ && digests_.contains(digest);
  }
  void Add(std::string digest, std::time_t now, const std::shared_ptr<const Trust>& trust) {
    const std::lock_guard lock(mutex_);
    if (now != second_ || trust != trust_) digests_.clear();
    second_ = now;
    trust_ = trust;
    digests_.insert(std::move(digest));
  }

 private:
  std::mutex mutex_;
  std::time_t second_ = 0;
  std::shared_ptr<const Trust> trust_;
  std::set<std::string> digests_;
};

}  // namespace

bool Pass::all_jobs() const { return !rule_ || rule_->jobs.names.empty(); }

bool Pass::Allows(std::string_view job) const { return !rule_ || rule_->jobs.Has(job); }

absl::Status Pass::Check(std::string_view job) const {
  if (Allows(job)) return absl::OkStatus();
  return absl::PermissionDeniedError("its token is not for job " + Quote(job));
}

class Gate::Impl {
 public:
  Impl(Options options, Log log)
      : options_(std::move(options)), log_(log ? std::move(log) : [](bool, const std::string&) {}) {
    options_.token = Trim(options_.token);
  }

  absl::Status Start() {
    if (auto problem = CheckToken(options_.token)) return absl::InvalidArgumentError(*problem);
    if (options_.tls_cert.empty() != options_.tls_key.empty()) {
      return absl::InvalidArgumentError("TLS needs both a certificate and its key");
    }
    if (!options_.tls_client_ca.empty() && options_.tls_cert.empty()) {
      return absl::InvalidArgumentError("a client CA needs TLS: give a certificate and its key");
    }
    SetTokens({});
    absl::Status status;
    if (!options_.token_file.empty()) {
      status.Update(watcher_.Add({{"token file", options_.token_file}}, "tokens",
                                 [this](const auto& files) { return LoadTokens(files[0]); }));
    }
    if (!options_.tls_cert.empty()) {
      status.Update(
          watcher_.Add({{"TLS certificate", options_.tls_cert}, {"TLS key", options_.tls_key}},
                       "certificate and key",
                       [this](const auto& files) { return LoadPair(files[0], files[1]); }));
    }
    if (!options_.tls_client_ca.empty()) {
      status.Update(watcher_.Add({{"client CA", options_.tls_client_ca}}, "client CA",
                                 [this](const auto& files) { return LoadTrust(files[0]); }));
    }
    if (status.ok()) watcher_.Start([this] { WarnOfExpiry(); });
    return status;
  }

  const Options& options() const { return options_; }
  uint64_t generation() const { return generation_; }
  std::shared_ptr<const ServedPair> served() const { return served_.Get(); }
  std::shared_ptr<const std::string> client_ca() const { return client_ca_.Get(); }

  // Looks at every rule, whichever matches.
  std::shared_ptr<const TokenRule> Find(const std::string& digest) const {
    const std::shared_ptr<const Rules> rules = rules_.Get();
    size_t found = 0;
    for (size_t i = 0; i < rules->size(); ++i) {
      found |= (i + 1) * static_cast<size_t>(TokensEqual(digest, (*rules)[i]->digest));
    }
    return found == 0 ? nullptr : (*rules)[found - 1];
  }

  // For a digest that is no secret from its caller. Thousands of streams are renewed at once.
  std::shared_ptr<const TokenRule> Lookup(const std::string& digest) const {
    const std::shared_ptr<const Rules> rules = rules_.Get();
    const auto found = std::partition_point(
        rules->begin(), rules->end(), [&](const auto& rule) { return rule->digest < digest; });
    return found != rules->end() && (*found)->digest == digest ? *found : nullptr;
  }

  absl::Status CheckCertificate(std::string_view pem) const {
    if (pem.empty()) return absl::UnauthenticatedError("it has no client certificate");
    const std::shared_ptr<const Trust> trust = trust_.Get();
    const std::time_t now = std::time(nullptr);
    std::string digest = Digest(pem);
    if (recent_.Has(digest, now, trust)) return absl::OkStatus();
    const auto chain = credentials::ParseCertificates({"its client certificate", std::string{pem}});
    if (!chain.ok()) return absl::UnauthenticatedError(chain.status().message());
    if (const absl::Status status = trust->Check(*chain); !status.ok()) {
      return absl::UnauthenticatedError("its client certificate " + std::string{status.message()});
    }
    recent_.Add(std::move(digest), now, trust);
    return absl::OkStatus();
  }

 private:
  // The rules are in order of digest, and no two have the same.
  void SetTokens(std::vector<credentials::ScopedToken> tokens) {
    if (!options_.token.empty()) {
      std::erase_if(tokens, [&](const auto& entry) { return entry.token == options_.token; });
      tokens.push_back({options_.token});
    }
    Rules rules;
    for (auto& [token, jobs] : tokens) {
      rules.push_back(std::make_shared<TokenRule>(TokenRule{Digest(token), std::move(jobs)}));
    }
    std::sort(rules.begin(), rules.end(),
              [](const auto& a, const auto& b) { return a->digest < b->digest; });
    rules_.Set(std::move(rules));
    ++generation_;
  }

  absl::Status LoadTokens(const File& file) {
    auto tokens = credentials::ParseTokens(file);
    if (!tokens.ok()) return tokens.status();
    SetTokens(*std::move(tokens));
    return absl::OkStatus();
  }

  absl::Status LoadPair(const File& certificate, const File& key) {
    absl::StatusOr<credentials::KeyPair> pair = credentials::ParseKeyPair(certificate, key);
    if (!pair.ok()) return pair.status();
    if (const absl::Status dates = credentials::CheckDates(*pair->chain[0]); !dates.ok()) {
      return certificate.Error(std::string{dates.message()});
    }
    Identity pem{credentials::ToPem(pair->chain), credentials::ToPem(*pair->key)};
    served_.Set({*std::move(pair), std::move(pem)});
    warned_ = false;
    return absl::OkStatus();
  }

  absl::Status LoadTrust(const File& file) {
    const auto authorities = credentials::ParseCertificates(file);
    if (!authorities.ok()) return authorities.status();
    absl::Status dates;
    for (const auto& authority : *authorities) {
      dates = credentials::CheckDates(*authority);
      if (dates.ok()) break;  // One in date is enough.
    }
    if (!dates.ok()) return file.Error(std::string{dates.message()});
    trust_.Set(Trust(*authorities, Trust::Peer::kClient));
    client_ca_.Set(credentials::ToPem(*authorities));
    return absl::OkStatus();
  }

  void WarnOfExpiry() {
    const std::shared_ptr<const ServedPair> served = served_.Get();
    if (!served || warned_) return;
    if (const absl::Status dates = credentials::CheckDates(*served->pair.chain[0]); !dates.ok()) {
      warned_ = true;
      log_(true, "the TLS certificate " + std::string{dates.message()} +
                     ", so no worker can connect; renew it");
    }
  }

  Options options_;
  const Log log_;
  Latest<Rules> rules_;
  Latest<ServedPair> served_;
  Latest<Trust> trust_;
  Latest<std::string> client_ca_;
  mutable RecentChains recent_;
  std::atomic<uint64_t> generation_ = 0;
  bool warned_ = false;
  Watcher watcher_{log_};  // Last, so that its thread stops first.
};

absl::StatusOr<std::shared_ptr<Gate>> Gate::Open(const Options& options, Log log) {
  auto impl = std::make_unique<Impl>(options, std::move(log));
  if (absl::Status status = impl->Start(); !status.ok()) return status;
  return std::shared_ptr<Gate>(new Gate(std::move(impl)));
}

Gate::Gate(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Gate::~Gate() = default;

bool Gate::tls() const { return !impl_->options().tls_cert.empty(); }

bool Gate::wants_token() const {
  return !impl_->options().token.empty() || !impl_->options().token_file.empty();
}

bool Gate::wants_certificate() const { return !impl_->options().tls_client_ca.empty(); }

absl::StatusOr<Pass> Gate::Admit(std::string_view authorization) const {
  Pass pass;
  if (!wants_token()) return pass;
  if (Trim(authorization).empty()) return absl::UnauthenticatedError("it has no token");
  constexpr std::string_view kScheme = "Bearer ";
  if (authorization.size() < kScheme.size() ||
      strncasecmp(authorization.data(), kScheme.data(), kScheme.size()) != 0) {
    return absl::UnauthenticatedError(
        "its token is wrong: the header must be `authorization: Bearer TOKEN`");
  }
  pass.rule_ = impl_->Find(Digest(Trim(authorization.substr(kScheme.size()))));
  if (!pass.rule_) return absl::UnauthenticatedError("its token is wrong");
  return pass;
}

absl::Status Gate::CheckCertificate(std::string_view chain) const {
  return wants_certificate() ? impl_->CheckCertificate(chain) : absl::OkStatus();
}

uint64_t Gate::generation() const { return impl_->generation(); }

absl::StatusOr<Pass> Gate::Renew(const Pass& pass) const {
  Pass renewed;
  if (!wants_token()) return renewed;
  if (pass.rule_) renewed.rule_ = impl_->Lookup(pass.rule_->digest);
  if (!renewed.rule_) return absl::UnauthenticatedError("its token has been revoked");
  return renewed;
}

std::shared_ptr<const Identity> Gate::identity() const {
  const std::shared_ptr<const ServedPair> served = impl_->served();
  return served ? std::shared_ptr<const Identity>(served, &served->pem) : nullptr;
}

std::shared_ptr<const std::string> Gate::client_ca() const { return impl_->client_ca(); }

void Gate::ServeTls(SSL_CTX& context) const {
  SSL_CTX_set_min_proto_version(&context, TLS1_2_VERSION);
  const auto show = [](SSL* connection, void* impl) {
    return credentials::Show(static_cast<Impl*>(impl)->served()->pair, *connection) ? 1 : 0;
  };
  SSL_CTX_set_cert_cb(&context, show, impl_.get());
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
    absl::Status status = CheckCertificate(
        connection == nullptr ? "" : credentials::ToPem(credentials::ShownBy(*connection)));
    if (!status.ok()) return status;
  }
  return Admit(authorization);
}

}  // namespace gradcoord::access
