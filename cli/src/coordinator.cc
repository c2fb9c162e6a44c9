#include "coordinator.h"

#include <netdb.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "gradcoord/access/gate.h"
#include "gradcoord/core/address.h"
#include "gradcoord/core/network.h"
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

// None for an unknown host, since listening on it fails with a better message.
std::vector<std::string> IpsOf(const std::string& address) {
  const std::string host = ParseAddress(address).value_or(Address()).host;
  const addrinfo hints = {.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
  addrinfo* entries = nullptr;
  if (host.empty() || getaddrinfo(host.c_str(), nullptr, &hints, &entries) != 0) return {};
  std::vector<std::string> ips;
  for (const addrinfo* entry = entries; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> ip{};
    getnameinfo(entry->ai_addr, entry->ai_addrlen, ip.data(), ip.size(), nullptr, 0,
                NI_NUMERICHOST);
    ips.emplace_back(ip.data());
  }
  freeaddrinfo(entries);
  return ips;
}

bool IsExposed(const std::string& address) {
  return !std::ranges::all_of(IpsOf(address), IsLoopback);
}

// Whether it is this host's own name, short or full, and means loopback here, as on Debian.
bool IsOwnLoopbackName(const std::string& address) {
  const auto first_label = [](const std::string& name) { return name.substr(0, name.find('.')); };
  std::array<char, NI_MAXHOST> own{};
  gethostname(own.data(), own.size() - 1);
  const std::string name = first_label(ParseAddress(address).value_or(Address()).host);
  if (name == "localhost" || !absl::EqualsIgnoreCase(name, first_label(own.data()))) return false;
  const std::vector<std::string> ips = IpsOf(address);
  return !ips.empty() && std::ranges::all_of(ips, IsLoopback);
}

// Other hosts resolve such a name to an address that this one cannot learn, so it listens on all.
// That needs what any address beyond loopback does.
CoordinatorOptions WidenOwnName(CoordinatorOptions options) {
  const bool ipv6 = std::ranges::any_of(InterfaceAddresses(), IsIpv6, &InterfaceAddress::ip);
  for (std::string* address : {&options.listen, &options.http}) {
    if (!IsOwnLoopbackName(*address)) continue;
    // The page is never opened wider than the service that it shows.
    const std::string served = ParseAddress(options.listen).value_or(Address()).host;
    if (address == &options.http && served != "::" && served != "0.0.0.0") continue;
    if (!options.access.authenticates() && !options.allow_unauthenticated) {
      Say((options.log_format == LogFormat::kText ? "warning: " : "") + *address +
              " is a loopback address on this host, so no other host can reach it. With "
              "authentication or --allow-unauthenticated, they could.",
          "warning");
      continue;
    }
    if (address == &options.listen && options.advertise.empty()) options.advertise = *address;
    *address = Address{ipv6 ? "::" : "0.0.0.0", ParseAddress(*address).value_or(Address()).port}
                   .ToString();
  }
  return options;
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

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Start(const CoordinatorOptions& given,
                                                                LogStyle style, OnFatal on_fatal) {
  SetUpLogging(given.log_level, style);
  const CoordinatorOptions options = WidenOwnName(given);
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
