#include "coordinator.h"

#include <netdb.h>
#include <spdlog/spdlog.h>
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
#include "gradcoord/core/socket_address.h"
#include "gradcoord/server/directory_store.h"
#include "logging.h"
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
  const std::optional<Address> parsed = ParseAddress(address);
  return parsed ? LookUpHost(parsed->host).ips : std::vector<std::string>();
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
      Warn(*address +
           " is a loopback address on this host, so no other host can reach it. With "
           "authentication or --allow-unauthenticated, they could.");
      continue;
    }
    if (options.access.needs_loopback()) {
      Warn(*address +
           " is a loopback address on this host, so no other host can reach it. With TLS or "
           "--allow-plaintext-token, they could.");
      continue;
    }
    if (address == &options.listen && options.advertise.empty()) options.advertise = *address;
    *address = Address{ipv6 ? "::" : "0.0.0.0", ParseAddress(*address).value_or(Address()).port}
                   .ToString();
  }
  return options;
}

absl::Status CheckExposure(const CoordinatorOptions& options) {
  if (options.access.authenticates()) return absl::OkStatus();
  const bool takes_tokens = options.log_format != LogFormat::kBesideWorkers;
  for (const auto& [flag, address, harm] :
       {std::tuple("--listen ", options.listen, "join, read or disturb"),
        std::tuple("--http ", options.http, "read")}) {
    if (std::ranges::all_of(IpsOf(address), IsLoopback)) continue;
    const std::string risk = flag + address +
                             " is not a loopback address, and there is no authentication: whoever "
                             "can reach it can " +
                             harm + " any job";
    if (!options.allow_unauthenticated) {
      return absl::FailedPreconditionError(
          risk + (takes_tokens ? ". Give --token-file or --tls-client-ca, or" : ". Give") +
          " --allow-unauthenticated to accept that.");
    }
    Warn(risk);
  }
  return absl::OkStatus();
}

// A name that reaches the coordinator is a name of its page too.
std::vector<std::string> HttpNames(const CoordinatorOptions& given) {
  std::vector<std::string> names = given.http_names;
  for (const std::string& text : {given.http, given.listen, given.advertise}) {
    if (const std::optional<Address> address = ParseAddress(text)) names.push_back(address->host);
  }
  return names;
}

// Null if the options ask for none.
absl::StatusOr<std::unique_ptr<server::Store>> OpenStore(const CoordinatorOptions& options) {
  if (!options.state_dir.empty()) return server::OpenDirectoryStore(options.state_dir);
  if (!options.kubernetes.name.empty()) return server::OpenKubernetesStore(options.kubernetes);
  return nullptr;
}

}  // namespace

Coordinator::~Coordinator() {
  http.reset();
  server.reset();
  DrainLog();
}

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Start(
    const CoordinatorOptions& given, std::function<void(const absl::Status&)> on_fatal) {
  SetUpLogging(given.log_level, given.log_format);
  const CoordinatorOptions options = WidenOwnName(given);
  RaiseDescriptorLimit();
  std::signal(SIGPIPE, SIG_IGN);  // Jobs carry on when the log's reader goes away,
  std::signal(SIGXFSZ, SIG_IGN);  // and when a file reaches its limit.
  if (absl::Status status = CheckExposure(options); !status.ok()) return status;
  const auto gate = access::Gate::Open(options.access, [](bool warning, const std::string& text) {
    spdlog::log(warning ? spdlog::level::warn : spdlog::level::info, text);
  });
  if (!gate.ok()) return gate.status();
  // Each server checks this too, but by then the first may have taken a store's lease.
  if (absl::Status status = (*gate)->CheckListening(options.http); !status.ok()) return status;
  auto store = OpenStore(options);
  if (!store.ok()) return store.status();
  const auto monitor = options.http.empty() ? nullptr : std::make_shared<observe::Monitor>();

  auto coordinator = std::make_unique<Coordinator>();
  auto started = server::Server::Start(options.listen, options.config,
                                       {.store = *std::move(store),
                                        .advertise = options.advertise,
                                        .lease_duration = options.lease_duration,
                                        .on_fatal = std::move(on_fatal),
                                        .observer = monitor,
                                        .gate = *gate,
                                        .threads = options.threads});
  if (!started.ok()) return started.status();
  coordinator->server = *std::move(started);
  if (monitor == nullptr) return coordinator;

  const auto status = std::bind_front(&server::Server::Status, coordinator->server.get());
  auto serving = observe::HttpServer::Start(
      options.http, *monitor, {.status = status, .gate = *gate, .names = HttpNames(given)});
  if (!serving.ok()) return serving.status();
  coordinator->http = *std::move(serving);
  return coordinator;
}

}  // namespace gradcoord::cli
