#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>

#include "budget.h"
#include "gradcoord/core/error.h"
#include "rounds/group.h"

namespace gradcoord::server {

// An epoch's keys, from which a tensor engine bootstraps. A key is set once. Its Epoch owns it. Not
// thread-safe.
//
// A rank waits for at most one key, which is not set.
class KeyStore {
 public:
  KeyStore(Roster& roster, Budget& budget) : roster_(roster), memory_(budget) {}

  void Handle(int rank, const v1::KeyRequest& request, const Group& world);

  // Says why it cannot, or nothing.
  std::optional<Error> Set(int rank, const std::string& key, const std::string& value);

  // Ends each wait whose rank is sure to fail in `world`, the group of all ranks.
  void FailWaits(const Group& world);

 private:
  static constexpr size_t kEntryBytes = 320;  // Besides its key and value.

  struct Entry {
    Message message;
    int rank;
  };
  using Waits = std::map<std::pair<std::string, int>, uint64_t>;  // Requests' ids, by key and rank.

  void StopWaiting(int rank);

  Roster& roster_;
  Reservation memory_;
  std::unordered_map<std::string, Entry> entries_;
  Waits waits_;
  std::map<int, Waits::iterator> by_rank_;
};

Message KeyReply(uint64_t id, const std::optional<Error>& error, bool waiting = false);

}  // namespace gradcoord::server
