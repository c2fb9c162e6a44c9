#include "search.h"

#include <netdb.h>

#include <algorithm>
#include <array>
#include <memory>
#include <thread>
#include <utility>

namespace gradcoord::client {
namespace {

// An address gets this long to itself. A frozen one then costs less than a coordinator's grace, and
// a sound one leaves the others with no connection to hold.
constexpr std::chrono::milliseconds kHeadStart(150);
// How long silent addresses are waited for once another has shown a fault in credentials.
constexpr std::chrono::seconds kLastChance(1);
// For a name that has had addresses. With a head start, it is still within a coordinator's grace.
constexpr std::chrono::milliseconds kLookupPatience(200);

Resolver::Answer AskSystem(const std::string& host, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found);
  if (error == EAI_AGAIN || error == EAI_FAIL || error == EAI_MEMORY || error == EAI_SYSTEM) {
    return std::nullopt;
  }
  if (error != 0) return std::vector<std::string>();
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> entries(found, freeaddrinfo);
  std::vector<std::string> ips;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> ip{};
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, ip.data(), ip.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0 &&
        std::find(ips.begin(), ips.end(), ip.data()) == ips.end()) {
      ips.emplace_back(ip.data());
    }
  }
  return ips;
}

}  // namespace

Resolver::Resolver() : Resolver([](const std::string& host) { return AskSystem(host, 0); }) {}

std::optional<std::vector<std::string>> Resolver::Poll(const std::string& host) {
  if (Answer ips = AskSystem(host, AI_NUMERICHOST); ips && !ips->empty()) return ips;
  Name& name = names_[host];
  const auto now = std::chrono::steady_clock::now();
  // A slow lookup outlives the try that began it, and serves the next. It cannot be cancelled, so
  // nothing waits for its thread.
  if (!name.lookup.valid()) {
    std::packaged_task<Answer()> task([host, look_up = look_up_] { return look_up(host); });
    name.lookup = task.get_future();
    name.asked_at = now;
    std::thread(std::move(task)).detach();
  }
  if (name.lookup.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    if (Answer answer = name.lookup.get()) name.ips = *std::move(answer);
    // Its answer may have lain here for hours.
    if (std::exchange(name.bypassed, false)) return std::nullopt;
  } else {
    if (name.ips.empty() || now - name.asked_at < kLookupPatience) return std::nullopt;
    name.bypassed = true;
  }
  std::vector<std::string> ips = name.ips;
  if (!ips.empty()) {
    const auto first = static_cast<std::ptrdiff_t>(name.turn++ % ips.size());
    std::rotate(ips.begin(), ips.begin() + first, ips.end());
  }
  return ips;
}

bool Resolver::has_late_lookup(const std::string& host) const {
  const auto found = names_.find(host);
  return found != names_.end() && found->second.bypassed;
}

std::vector<std::string> Resolver::PollLateLookup(const std::string& host) {
  if (!has_late_lookup(host)) return {};
  Name& name = names_[host];
  if (name.lookup.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return {};
  name.bypassed = false;
  if (Answer answer = name.lookup.get()) name.ips = *std::move(answer);
  return name.ips;
}

Search::Search(Route::Target target, Secrets secrets, Resolver& resolver)
    : target_(std::move(target)), secrets_(std::move(secrets)), resolver_(resolver) {}

const std::string& Search::name() const {
  return secrets_.server_name.empty() ? target_.given.host : secrets_.server_name;
}

bool Search::busy() const {
  if (!resolved_ || !untried_.empty() || !handshakes_.empty()) return true;
  const bool may_learn = trouble_.advice.empty() && resolver_.has_late_lookup(target_.address.host);
  return dialling_ > 0 && (give_up_at_ || may_learn);
}

std::optional<Address> Search::Next() {
  const auto now = std::chrono::steady_clock::now();
  if (give_up_at_ && now >= *give_up_at_) give_up_at_.reset();
  handshakes_.remove_if([&](Handshake& handshake) {
    if (!handshake.Poll()) return false;
    if (handshake.finding()) {
      trouble_ = *handshake.finding();
      give_up_at_ = now + kLastChance;
    }
    return true;
  });
  if (!resolved_) {
    const std::optional<std::vector<std::string>> ips = resolver_.Poll(target_.address.host);
    if (!ips) return std::nullopt;
    resolved_ = true;
    Learn(*ips);
    if (ips->empty()) trouble_ = {"the host is unknown"};
  }
  Learn(resolver_.PollLateLookup(target_.address.host));
  if (untried_.empty() || now < next_at_) return std::nullopt;
  next_at_ = now + kHeadStart;
  ++dialling_;
  Address ip{std::move(untried_.front()), target_.address.port};
  untried_.pop_front();
  return ip;
}

void Search::Learn(const std::vector<std::string>& ips) {
  for (const std::string& ip : ips) {
    if (std::find(known_.begin(), known_.end(), ip) != known_.end()) continue;
    known_.push_back(ip);
    untried_.push_back(ip);
  }
}

void Search::OnFailed(const Address& ip, std::string cause, bool examine) {
  --dialling_;
  next_at_ = {};
  if (trouble_.advice.empty()) trouble_ = {std::move(cause)};
  if (examine) handshakes_.emplace_back(ip, name(), secrets_);
}

}  // namespace gradcoord::client
