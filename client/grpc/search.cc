#include "search.h"

#include <netdb.h>

#include <algorithm>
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

}  // namespace

void Resolver::Refresh(const std::string& host) {
  ++turn_;
  if (const std::optional<SocketAddress> ip = SocketAddress::Parse(host)) {
    ips_ = {IpOf(*ip->get())};
    return;
  }
  Poll();  // An answer that came after its try had ended may have lain here for hours.
  if (pending()) return;
  std::packaged_task<HostLookup()> task(std::bind_front(look_up_, host));
  lookup_ = task.get_future();
  asked_at_ = std::chrono::steady_clock::now();
  std::thread(std::move(task)).detach();  // It cannot be cancelled, so nothing waits for it.
}

std::vector<std::string> Resolver::Poll() {
  if (pending() && lookup_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    const auto [ips, error] = lookup_.get();
    // After these the name may well exist: no name server could say.
    if (error != EAI_AGAIN && error != EAI_FAIL && error != EAI_MEMORY && error != EAI_SYSTEM) {
      ips_ = ips;
    }
  }
  if (pending() && std::chrono::steady_clock::now() - asked_at_ < kLookupPatience) return {};
  std::vector<std::string> ips;
  ips.reserve(ips_.size());
  for (size_t i = 0; i < ips_.size(); ++i) ips.push_back(ips_[(turn_ - 1 + i) % ips_.size()]);
  return ips;
}

Search::Search(Route::Target target, Secrets secrets, Resolver& resolver)
    : target_(std::move(target)), secrets_(std::move(secrets)), resolver_(resolver) {
  resolver_.Refresh(target_.address.host);
}

const std::string& Search::name() const {
  return secrets_.server_name.empty() ? target_.given.host : secrets_.server_name;
}

bool Search::busy() const {
  if ((ips_.empty() && resolver_.pending()) || tried_ < ips_.size() || !handshakes_.empty()) {
    return true;
  }
  const bool may_learn = trouble_.advice.empty() && resolver_.pending();
  return dialling_ > 0 && (give_up_at_ || may_learn);
}

std::optional<Address> Search::Next() {
  const auto now = std::chrono::steady_clock::now();
  if (give_up_at_ && now >= *give_up_at_) give_up_at_.reset();
  handshakes_.remove_if([&](Handshake& handshake) {
    std::optional<Trouble> finding;
    const bool ended = handshake.Poll(finding);
    if (finding) {
      trouble_ = *finding;
      give_up_at_ = now + kLastChance;
    }
    return ended;
  });
  for (const std::string& ip : resolver_.Poll()) {
    if (std::ranges::count(ips_, ip) == 0) ips_.push_back(ip);
  }
  if (ips_.empty() && !resolver_.pending()) trouble_ = {"the host is unknown"};
  if (tried_ == ips_.size() || now < next_at_) return std::nullopt;
  next_at_ = now + kHeadStart;
  ++dialling_;
  return Address{ips_[tried_++], target_.address.port};
}

void Search::OnFailed(const Address& ip, std::string cause, bool examine) {
  --dialling_;
  next_at_ = {};
  if (trouble_.advice.empty()) trouble_ = {std::move(cause)};
  if (examine) handshakes_.emplace_back(ip, name(), secrets_);
}

}  // namespace gradcoord::client
