// The exchange may be overheard, so no token goes through it. Each rank makes its own, and sends
// rank 0 the digest. Rank 0 answers with its address and its certificate.

#include "gradcoord/worker/hosting.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <mutex>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "gradcoord/access/gate.h"
#include "gradcoord/client/options.h"
#include "gradcoord/core/address.h"
#include "gradcoord/core/socket_address.h"
#include "gradcoord/core/text.h"
#include "gradcoord/credentials/digest.h"
#include "gradcoord/credentials/pem.h"
#include "gradcoord/proto/hosts.h"
#include "gradcoord/server/server.h"

namespace gradcoord {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Coordinator = std::shared_ptr<server::Server>;
using Gate = std::shared_ptr<access::Gate>;
using Json = nlohmann::json;

// The ranks trust that one certificate alone, so it need not name the host.
constexpr char kCertifiedName[] = "gradcoord";

// The coordinators whose own rank has left, and when they must stop waiting for the others.
std::atomic<int> retiring = 0;
std::atomic<Clock::time_point> stop_by = Clock::time_point::max();

void Retire(server::Server* server) {
  // Registered this late, it runs before the destructors of the statics that a coordinator uses.
  static std::once_flag hooked;
  std::call_once(hooked, [] {
    std::atexit(FinishHosting);
    pthread_atfork(nullptr, nullptr, [] { retiring = 0; });
  });
  ++retiring;
  std::packaged_task<void()> stop([server] {
    for (auto pause = 1ms; server->workers() > 0 && Clock::now() < stop_by.load(); pause *= 2) {
      pause = std::min(pause, 100ms);
      std::this_thread::sleep_for(pause);
    }
    delete server;
    --retiring;
  });
  const std::future<void> stopped = stop.get_future();
  std::thread(std::move(stop)).detach();
  stopped.wait_for(1s);
}

// Starts a coordinator on a free port of `ip`. It outlives the pointer until all its workers have
// left, or until FinishHosting. Dropping the pointer, on any thread, waits up to 1 s for that.
absl::StatusOr<Coordinator> HostCoordinator(const std::string& ip, const Gate& gate) {
  // Each rank is told of whatever concerns it, so a log would only repeat that.
  auto server = server::Server::Start(Address{ip, 0}.ToString(), {}, {.log = false, .gate = gate});
  if (!server.ok()) return ToStatus({ErrorKind::kUnavailable, Describe(server.status())});
  return Coordinator(server->release(), [owner = getpid()](auto* dropped) {
    // In a forked child the threads and sockets are the parent's.
    if (getpid() == owner) Retire(dropped);
  });
}

std::string RandomToken() {
  std::random_device random("/dev/urandom");  // By default it trusts the processor alone.
  std::string token;
  while (token.size() < 64) absl::StrAppend(&token, absl::Hex(random(), absl::kZeroPad8));
  return token;
}

// A variable that names a host, without the brackets of an IPv6 address.
std::string HostVariable(const char* name) {
  std::string host = Variable(name);
  std::erase_if(host, [](char c) { return c == '[' || c == ']'; });
  return host;
}

// Where this rank reaches its launcher. Empty if that is not known.
std::string MasterIp() {
  const std::string name = HostVariable("MASTER_ADDR");
  const HostLookup found = name.empty() ? HostLookup() : LookUpHost(name);
  return found.ips.empty() ? "" : found.ips.front();
}

// A name can mean loopback here and another address elsewhere, so for one it listens on all.
absl::StatusOr<Coordinator> ListenAs(const std::string& host, const Gate& gate) {
  if (IsIpv6(host) || SocketAddress::Parse(host)) return HostCoordinator(host, gate);
  absl::StatusOr<Coordinator> on_both = HostCoordinator("::", gate);
  return on_both.ok() ? on_both : HostCoordinator("0.0.0.0", gate);
}

// Starts `coordinator`, and returns how to reach it or why it did not start.
Json Host(const std::string& host, access::Options access, Coordinator& coordinator) {
  if (!IsLoopback(host)) access.self_signed_name = kCertifiedName;
  const absl::StatusOr<Gate> gate = access::Gate::Open(access);
  const absl::StatusOr<Coordinator> started = gate.ok() ? ListenAs(host, *gate) : gate.status();
  if (!started.ok()) return {{"error", std::string(started.status().message())}};
  coordinator = *started;
  const Address address{host, ParseAddress(coordinator->address())->port};
  return {{"address", address.ToString()},
          {"certificate", access.tls() ? (*gate)->tls_files().pair->chain.pem : ""}};
}

// Rank 0's answer to the ranks' questions. `chosen_token` lets other callers in, and may be empty.
Json Offer(const std::vector<std::string>& questions, const std::string& master_ip,
           const std::string& chosen_token, Coordinator& coordinator) {
  access::Options access = {.token = chosen_token};
  std::vector<std::string> hosts;
  for (const std::string& question : questions) {
    const std::vector<std::string> words = absl::StrSplit(question, ' ');
    if (words.size() != 2 || !absl::Base64Unescape(words[0], &hosts.emplace_back())) {
      return {{"error", absl::StrCat("the question of rank ", access.token_digests.size(),
                                     " is malformed; all ranks must be of one release")}};
    }
    access.token_digests.push_back(words[1]);
  }
  std::string host = HostVariable("GRADCOORD_HOST");
  if (host.empty()) {
    const proto::EndpointChoice choice = proto::ChooseHostingEndpoint(hosts, master_ip);
    if (choice.problem) return {{"error", *choice.problem}};
    host = choice.endpoint.ip;
  } else if (!ParseAddress("[" + host + "]:0")) {
    return {{"error", "GRADCOORD_HOST is " + Quote(host) + "; it must be a name or an IP address"}};
  }
  return Host(host, std::move(access), coordinator);
}

// Rank 0's offer to every rank. On that rank it starts `coordinator`.
absl::StatusOr<std::string> Share(const std::string& digest, const std::string& chosen_token,
                                  const Exchange& exchange, Coordinator& coordinator) {
  const std::string master_ip = MasterIp();
  const std::string host = absl::Base64Escape(proto::DescribeHost(master_ip).SerializeAsString());
  return exchange(host + " " + digest, [&](const std::vector<std::string>& questions) {
    return Offer(questions, master_ip, chosen_token, coordinator).dump();
  });
}

// Has `options` lead to the coordinator of `offer`.
absl::Status Accept(const Json& offer, JobOptions& options) {
  const auto has = [&](const char* key) { return offer.contains(key) && offer[key].is_string(); };
  if (!has("address") || !has("certificate")) {
    const std::string cause = has("error") ? offer["error"] : "its answer is malformed";
    return ToStatus(
        {ErrorKind::kUnavailable, "rank 0 could not host the coordinator: " + cause, {0}});
  }
  offer["address"].get_to(options.address);
  offer["certificate"].get_to(options.tls.ca_pem);
  if (!options.tls.ca_pem.empty()) options.tls.server_name = kCertifiedName;
  return absl::OkStatus();
}

std::optional<std::string> CheckHosting(const JobOptions& options, bool has_exchange) {
  if (options.min_workers != 0 || options.max_workers != 0) {
    return "an elastic job needs a coordinator that outlives its workers. Give the address of a "
           "`gradcoord serve`, or set GRADCOORD_ADDRESS";
  }
  if (options.tls != TlsOptions() && options.tls != DefaultOptions().tls) {
    return "TLS needs the address of a `gradcoord serve`";
  }
  if (options.world_size > 1 && !has_exchange) {
    return "there is no address, and no exchange by which rank 0 could share one. Give either, or "
           "start the ranks with `gradcoord run`";
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<Job> ConnectOrHost(JobOptions options, const Exchange& exchange) {
  if (!options.address.empty()) return Connect(std::move(options));
  if (auto problem = CheckHosting(options, exchange != nullptr)) {
    return ToStatus({ErrorKind::kJoin, "cannot join: " + *problem});
  }
  options.token_file.clear();
  options.tls = {};
  options.host_rank = 0;
  if (absl::Status status = CheckOptions(options); !status.ok()) return status;

  const std::string chosen_token = std::exchange(options.token, RandomToken());
  const std::string digest = credentials::Sha256Hex(options.token);
  Coordinator coordinator;
  Json offer;
  if (options.world_size == 1) {
    offer = Host("127.0.0.1", {.token = chosen_token, .token_digests = {digest}}, coordinator);
  } else {
    const absl::StatusOr<std::string> answer = Share(digest, chosen_token, exchange, coordinator);
    if (!answer.ok()) return answer.status();
    offer = Json::parse(*answer, nullptr, /*allow_exceptions=*/false);
  }
  if (absl::Status status = Accept(offer, options); !status.ok()) return status;
  return Connect(std::move(options), std::move(coordinator));
}

void FinishHosting() {
  stop_by = Clock::now() + 5s;
  while (retiring > 0) std::this_thread::sleep_for(1ms);
  stop_by = Clock::time_point::max();
}

}  // namespace gradcoord
