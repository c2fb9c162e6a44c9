#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradcoord/client/route.h"
#include "gradcoord/core/socket_address.h"
#include "handshake.h"

namespace gradcoord::client {

// Looks one name up without blocking, and remembers its addresses for when the name servers are
// slow or down. Its owner keeps it from one Search to the next, and calls it from one thread at a
// time.
//
// gRPC's resolver is not used. It waits between lookups, and at release 1.51 tries a name's
// addresses one after another, so a frozen one would cost a worker its place in the epoch.
class Resolver {
 public:
  using LookUp = std::function<HostLookup(const std::string& host)>;

  explicit Resolver(LookUp look_up = LookUpHost) : look_up_(std::move(look_up)) {}

  // Starts a lookup, unless a slow one from an earlier try is still under way.
  void Refresh(const std::string& host);

  // The addresses that are worth dialling now: none while a fresh answer may be about to come. Each
  // Refresh starts them one further along, so that no address is always tried first.
  std::vector<std::string> Poll();

  // Whether a later Poll may give other addresses.
  bool pending() const { return lookup_.valid(); }

 private:
  LookUp look_up_;
  std::future<HostLookup> lookup_;
  std::chrono::steady_clock::time_point asked_at_;
  std::vector<std::string> ips_;  // The last answer.
  size_t turn_ = 0;
};

// One try at a target. It hands out the host's IP addresses one by one, for its caller to dial side
// by side until one answers, and finds out why none did. It never blocks. The transport or the
// status query that made it owns it, and calls it from one thread at a time.
class Search {
 public:
  // How often to call Next while busy().
  static constexpr std::chrono::milliseconds kPollInterval{2};

  // `resolver` is that of the target's host, and serves no other Search meanwhile. Call Next
  // before asking whether it is busy.
  Search(Route::Target target, Secrets secrets, Resolver& resolver);

  const Route::Target& target() const { return target_; }
  const Secrets& secrets() const { return secrets_; }
  // What the certificate must be for.
  const std::string& name() const;

  // An address to dial now.
  std::optional<Address> Next();

  // A dial failed. With `examine`, TLS may be the cause.
  void OnFailed(const Address& ip, std::string cause, bool examine);

  // Whether it has more to do than to wait for the dials.
  bool busy() const;

  // Whether every address has failed, or one has for its credentials and the rest are silent.
  bool failed() const { return !busy() && (dialling_ == 0 || !trouble_.advice.empty()); }

  // The most telling so far.
  const Trouble& trouble() const { return trouble_; }

 private:
  Route::Target target_;
  Secrets secrets_;
  Resolver& resolver_;
  std::vector<std::string> ips_;
  size_t tried_ = 0;  // Of `ips_`.
  std::chrono::steady_clock::time_point next_at_;
  int dialling_ = 0;
  std::optional<std::chrono::steady_clock::time_point> give_up_at_;
  std::list<Handshake> handshakes_;
  Trouble trouble_{"it did not answer"};
};

}  // namespace gradcoord::client
