#include "api_client.h"

#include <httplib.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/version.h"

namespace gradcoord::server::kubernetes {
namespace {

// The API server closes a connection that has been idle for 90 s, and a balancer in front of it may
// forget one without a word.
constexpr std::chrono::seconds kLongestIdle(30);
// A store that obeyed any pause could be silenced for good by one bad header.
constexpr int kLongestPauseSeconds = 60;

absl::Time ParseHttpDate(const std::string& text) {
  absl::Time time;
  const bool parsed = absl::ParseTime("%a, %d %b %Y %H:%M:%S GMT", text, &time, nullptr);
  return parsed ? time : absl::InfinitePast();
}

// How long a server that is overloaded, or is starting, wants to be left alone.
std::optional<std::chrono::seconds> PauseAskedBy(const httplib::Response& response) {
  const bool says_when = response.status >= 500 && response.has_header("Retry-After");
  if (response.status != 429 && !says_when) return std::nullopt;
  const int seconds = ParseInt(response.get_header_value("Retry-After")).value_or(1);
  return std::chrono::seconds(std::clamp(seconds, 1, kLongestPauseSeconds));
}

// Later releases of httplib serve several TLS libraries, and have dropped OpenSSL's accessors.
SSL_CTX* ContextOf(const auto& client) {
  if constexpr (requires { client.tls_context(); }) {
    return static_cast<SSL_CTX*>(client.tls_context());
  } else {
    return client.ssl_context();
  }
}

const char* WhyNotVerified(const auto& result, const auto& client) {
  if constexpr (requires { result.ssl_backend_error(); }) {
    return X509_verify_cert_error_string(static_cast<long>(result.ssl_backend_error()));
  } else {
    return X509_verify_cert_error_string(client.get_openssl_verify_result());
  }
}

std::string WhyNoReply(const httplib::Result& result, const httplib::SSLClient& client,
                       const std::string& authority, Time timeout) {
  switch (result.error()) {
    case httplib::Error::Connection:
    case httplib::Error::ConnectionTimeout:
      return "is out of reach. It may be down, or a NetworkPolicy may block the way to it";
    case httplib::Error::SSLLoadingCerts:
      return "cannot be verified, as " + authority + " holds no certificate";
    case httplib::Error::SSLServerVerification:
      return "has a certificate that " + authority + " does not vouch for (" +
             WhyNotVerified(result, client) + ")";
    case httplib::Error::SSLConnection:
      return "did not complete a TLS handshake within " + FormatDuration(timeout);
    default:
      return "broke off, or did not answer within " + FormatDuration(timeout);
  }
}

}  // namespace

std::string TextAt(const Json& object, const std::string& pointer) {
  const Json::json_pointer place(pointer);
  return object.contains(place) && object[place].is_string() ? object[place].get<std::string>()
                                                             : std::string();
}

ApiClient::ApiClient(const Cluster& cluster, std::chrono::seconds timeout)
    : server_(cluster.server), credentials_(cluster.credentials), timeout_(timeout) {}

ApiClient::~ApiClient() = default;

absl::StatusOr<Json> ApiClient::Send(const Call& call) {
  const Clock::time_point deadline = Clock::now() + timeout_;
  absl::StatusOr<Json> reply;
  do {
    if (paused_until_ >= deadline) {
      reply = pause_cause_;
      break;
    }
    std::this_thread::sleep_until(std::exchange(paused_until_, {}));
    reply = Exchange(call);
  } while (paused_until_ != Clock::time_point());
  if (reply.ok()) return reply;
  return absl::Status(reply.status().code(),
                      "cannot " + call.what + ": " + std::string{reply.status().message()});
}

absl::Status ApiClient::Connect() {
  auto client = std::make_unique<httplib::SSLClient>(server_.host, server_.port);
  if (!client->is_valid()) return absl::InternalError("OpenSSL could not be set up");
  client->set_ca_cert_path(credentials_ + "/ca.crt");
  client->enable_server_certificate_verification(true);
  // httplib's own check of the name is looser: it falls back on the common name.
  X509_VERIFY_PARAM* expected = SSL_CTX_get0_param(ContextOf(*client));
  if (X509_VERIFY_PARAM_set1_ip_asc(expected, server_.host.c_str()) != 1 &&
      X509_VERIFY_PARAM_set1_host(expected, server_.host.c_str(), 0) != 1) {
    return absl::InternalError("OpenSSL cannot verify the name " + Quote(server_.host));
  }
  client->set_connection_timeout(timeout_);
  client->set_read_timeout(timeout_);
  client->set_write_timeout(timeout_);
  client->set_keep_alive(true);
  client->set_tcp_nodelay(true);
  client_ = std::move(client);
  return absl::OkStatus();
}

absl::StatusOr<Json> ApiClient::Exchange(const Call& call) {
  const absl::StatusOr<std::string> token = ReadCredential(credentials_, "token");
  if (!token.ok()) return token.status();
  if (const std::optional<std::string> problem = CheckToken(*token)) {
    return absl::FailedPreconditionError("in " + Quote(credentials_ + "/token") + ", " + *problem);
  }

  httplib::Request request;
  request.method = call.method;
  // The server gives up when we do, so that a write does not land long after.
  httplib::Params query(call.query.begin(), call.query.end());
  query.emplace("timeout", std::to_string(timeout_.count()) + "s");
  request.path = httplib::append_query_params(call.path, query);
  request.headers = {{"Authorization", "Bearer " + *token},
                     {"Accept", "application/json"},
                     {"User-Agent", std::string("gradcoord/").append(Version())}};
  if (!call.body.is_null()) {
    request.set_header("Content-Type", "application/json");
    request.body = call.body.dump(-1, ' ', false, Json::error_handler_t::replace);
  }

  const absl::StatusOr<httplib::Response> response = Transmit(request);
  if (!response.ok()) return response.status();
  server_time_ = ParseHttpDate(response->get_header_value("Date"));
  Json reply = Json::parse(response->body, nullptr, /*allow_exceptions=*/false);
  if (response->status / 100 == 2 && !TextAt(reply, "/apiVersion").empty()) return reply;
  // Behind a load balancer, a new connection may reach a healthier server.
  if (response->status >= 500) client_.reset();
  absl::Status refusal = Refusal(response->status, reply);
  if (const std::optional<std::chrono::seconds> pause = PauseAskedBy(*response)) {
    paused_until_ = Clock::now() + *pause;
    pause_cause_ = refusal;
  }
  return refusal;
}

absl::StatusOr<httplib::Response> ApiClient::Transmit(const httplib::Request& request) {
  const Clock::time_point began = Clock::now();
  if (began - used_at_ > kLongestIdle) client_.reset();
  while (true) {
    const bool reused = client_ != nullptr;
    if (!reused) {
      if (absl::Status status = Connect(); !status.ok()) return status;
    }
    httplib::Result result = client_->send(request);
    used_at_ = Clock::now();
    if (result) return std::move(*result);
    const std::string why = WhyNoReply(result, *client_, Quote(credentials_ + "/ca.crt"), timeout_);
    client_.reset();
    // Some releases of httplib take a TLS connection that the server has closed for a live one.
    if (!reused || used_at_ - began >= timeout_) {
      return absl::UnavailableError("the API server at " + server_.ToString() + " " + why);
    }
  }
}

absl::Status ApiClient::Refusal(int code, const Json& reply) const {
  const std::string server = "the API server at " + server_.ToString();
  if (code == 429 && TextAt(reply, "/kind") != "Status") {  // As from its own rate limiter.
    return absl::UnavailableError(server + " is overloaded or unwell (too many requests)");
  }
  if (TextAt(reply, "/kind") != "Status") {
    return absl::UnavailableError(server + " answered with HTTP status " + std::to_string(code) +
                                  " and a body that is not Kubernetes's");
  }
  const std::string message = TextAt(reply, "/message");
  const std::string said = " (" + Printable(message, limits::kReasonBytes) + ")";
  const std::string reason = TextAt(reply, "/reason");

  if (code == 401) {
    return absl::UnauthenticatedError(
        server + " does not accept the token in " + Quote(credentials_ + "/token") +
        ". It may have expired, or its service account may have been deleted");
  }
  if (code == 403 && absl::StrContains(message, " quota: ")) {
    return absl::ResourceExhaustedError("a ResourceQuota of the namespace forbids it" + said +
                                        ". Allow one Lease, and one ConfigMap for each job");
  }
  if (code == 403 && absl::StrContains(message, " cannot ")) {
    return absl::PermissionDeniedError("RBAC forbids it" + said +
                                       ". Bind the service account to a Role like the chart's");
  }
  if (code == 403) return absl::PermissionDeniedError(server + " forbids it" + said);
  if (reason == "NotFound") return absl::NotFoundError("something is missing" + said);
  // A quota's counter is an object too, and a race for it says nothing about ours.
  if (code == 409 && TextAt(reply, "/details/kind") != "resourcequotas") {
    return absl::AbortedError("another writer came first" + said);
  }
  if (absl::StrContains(message, "database space exceeded")) {
    return absl::ResourceExhaustedError("the cluster's etcd is full" + said);
  }
  if (code == 409 || code == 410 || code == 429 || code >= 500) {
    return absl::UnavailableError(server + " is overloaded or unwell" + said);
  }
  return absl::FailedPreconditionError(server + " refused with HTTP status " +
                                       std::to_string(code) + said);
}

}  // namespace gradcoord::server::kubernetes
