#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <future>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradcoord/client/route.h"
#include "handshake.h"

namespace gradcoord::client {

// Looks names up with the system's resolver, afresh each time, and without blocking. Its owner
// keeps it from one Search to the next, and calls it from one thread at a time.
//
// gRPC's resolver is not used. It waits between lookups, and at release 1.51 tries a name's
// addresses one after another, so a frozen one would cost a worker its place in the epoch.
class Resolver {
 public:
  // A host's IP addresses, none if it is unknown, or nothing if no name server could say.
  using Answer = std::optional<std::vector<std::string>>;
  using LookUp = std::function<Answer(const std::string& host)>;

  Resolver();
  explicit Resolver(LookUp look_up) : look_up_(std::move(look_up)) {}

  // The host's IP addresses, none if it is unknown, or nothing yet. While name servers are slow or
  // down, those that it last had. Each answer starts one further along than the last, so that no
  // address is always tried first.
  std::optional<std::vector<std::string>> Poll(const std::string& host);

  // Whether Poll went ahead without a lookup, and that lookup's addresses once it has them.
  bool has_late_lookup(const std::string& host) const;
  std::vector<std::string> PollLateLookup(const std::string& host);

 private:
  struct Name {
    std::future<Answer> lookup;
    std::chrono::steady_clock::time_point asked_at;
    bool bypassed = false;  // A try has gone ahead without this lookup.
    std::vector<std::string> ips;
    size_t turn = 0;
  };

  LookUp look_up_;
  std::map<std::string, Name> names_;
};

// One try at a target. It hands out the host's IP addresses one by one, for its caller to dial side
// by side until one answers, and finds out why none did. It never blocks. The transport or the
// status query that made it owns it, and calls it from one thread at a time.
class Search {
 public:
  // How often to call Next while busy().
  static constexpr std::chrono::milliseconds kPollInterval{2};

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
  void Learn(const std::vector<std::string>& ips);

  Route::Target target_;
  Secrets secrets_;
  Resolver& resolver_;
  bool resolved_ = false;
  std::vector<std::string> known_;
  std::deque<std::string> untried_;
  std::chrono::steady_clock::time_point next_at_;
  int dialling_ = 0;
  std::optional<std::chrono::steady_clock::time_point> give_up_at_;
  std::list<Handshake> handshakes_;
  Trouble trouble_{"it did not answer"};
};

}  // namespace gradcoord::client
