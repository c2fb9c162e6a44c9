#include "coordinator.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/resource.h>

#include <csignal>
#include <string>
#include <tuple>
#include <utility>

#include "gradcoord/access/gate.h"
#include "gradcoord/core/address.h"
#include "gradcoord/observe/http_server.h"
#include "gradcoord/server/directory_store.h"
#include "log_queue.h"
#include "messages.h"

namespace gradcoord::cli {
namespace {

// Each worker takes a descriptor, and the usual soft limit is 1,024.
void RaiseDescriptorLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

bool IsLoopback(const addrinfo& entry) {
  if (entry.ai_family == AF_INET) {
    const in_addr& ip = reinterpret_cast<const sockaddr_in*>(entry.ai_addr)->sin_addr;
    return ntohl(ip.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  const in6_addr& ip = reinterpret_cast<const sockaddr_in6*>(entry.ai_addr)->sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&ip) ||
         (IN6_IS_ADDR_V4MAPPED(&ip) && ip.s6_addr[12] == IN_LOOPBACKNET);
}

// An unknown host is not, since listening on it fails with a better message.
bool IsExposed(const std::string& address) {
  const std::string host = ParseAddress(address).value_or(Address()).host;
  const addrinfo hints = {.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
  addrinfo* entries = nullptr;
  if (host.empty() || getaddrinfo(host.c_str(), nullptr, &hints, &entries) != 0) return false;
  bool exposed = false;
  for (const addrinfo* entry = entries; entry != nullptr; entry = entry->ai_next) {
    exposed = exposed || !IsLoopback(*entry);
  }
  freeaddrinfo(entries);
  return exposed;
}

absl::Status CheckExposure(const CoordinatorOptions& options, bool takes_tokens) {
  if (options.access.authenticates()) return absl::OkStatus();
  for (const auto& [flag, address, harm] :
       {std::tuple("--listen ", options.listen, "join, read or disturb"),
        std::tuple("--http ", options.http, "read")}) {
    if (!IsExposed(address)) continue;
    const std::string risk = flag + address +
                             " is not a loopback address, and there is no authentication: whoever "
                             "can reach it can " +
                             harm + " any job";
    if (!options.allow_unauthenticated) {
      return absl::FailedPreconditionError(
          risk + (takes_tokens ? ". Give --token-file or --tls-client-ca, or" : ". Give") +
          " --allow-unauthenticated to accept that.");
    }
    Say((options.log_format == LogFormat::kText ? "warning: " : "") + risk, "warning");
  }
  return absl::OkStatus();
}

// Null if the options ask for none.
absl::StatusOr<std::unique_ptr<server::Store>> OpenStore(const CoordinatorOptions& options) {
  if (!options.state_dir.empty()) return server::OpenDirectoryStore(options.state_dir);
  if (!options.kubernetes.name.empty()) return server::OpenKubernetesStore(options.kubernetes);
  return nullptr;
}

}  // namespace

Coordinator::Coordinator() = default;

Coordinator::~Coordinator() {
  http_.reset();
  server_.reset();
  DrainLogQueue();
}

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Start(const CoordinatorOptions& options,
                                                                LogStyle style, OnFatal on_fatal) {
  SetUpLogging(options.log_level, style);
  RaiseDescriptorLimit();
  std::signal(SIGPIPE, SIG_IGN);  // Jobs carry on when the log's reader goes away,
  std::signal(SIGXFSZ, SIG_IGN);  // and when a file reaches its limit.
  if (absl::Status status = CheckExposure(options, style != LogStyle::kBesideWorkers);
      !status.ok()) {
    return status;
  }
  const auto gate = access::Gate::Open(options.access, Log);
  if (!gate.ok()) return gate.status();
  auto store = OpenStore(options);
  if (!store.ok()) return store.status();
  const auto monitor = options.http.empty() ? nullptr : std::make_shared<observe::Monitor>();

  std::unique_ptr<Coordinator> coordinator(new Coordinator);
  auto server = server::Server::Start(options.listen, options.config,
                                      {.store = *std::move(store),
                                       .advertise = options.advertise,
                                       .lease_duration = options.lease_duration,
                                       .on_fatal = std::move(on_fatal),
                                       .observer = monitor,
                                       .gate = *gate,
                                       .threads = static_cast<int>(options.threads)});
  if (!server.ok()) return server.status();
  coordinator->server_ = *std::move(server);
  if (monitor == nullptr) return coordinator;

  const auto status = [&server = *coordinator->server_](const v1::StatusRequest& request) {
    return server.Status(request);
  };
  auto http = observe::HttpServer::Start(options.http, *monitor, {.status = status, .gate = *gate});
  if (!http.ok()) return http.status();
  coordinator->http_ = *std::move(http);
  return coordinator;
}

std::string Coordinator::http_address() const { return http_ ? http_->address() : ""; }

}  // namespace gradcoord::cli
