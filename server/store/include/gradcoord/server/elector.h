#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "gradcoord/server/store.h"

namespace gradcoord::server {

// A monotonic clock that runs on while the process is stopped or the machine sleeps.
Time LeaseClock();

// One process's part in the election: it takes the store's lease when that is free, and renews it.
//
// A rival takes a lease that has been unchanged for its whole duration, as it has seen or as the
// store says. The holder trusts it for four fifths of that from before the write began. So clocks
// need only run at about the same rate.
//
// StoreThreads owns it, and it has no thread of its own. One thread calls Step and Resign, which
// block; the rest is thread-safe.
class Elector {
 public:
  struct Standing {
    bool known = false;  // A Step has ended.
    uint64_t store = 0;
    uint64_t term = 0;
    bool leading = false;  // It took `term`, and has not seen anyone take a later one.
    std::string leader;    // The address of another that holds the lease.
    absl::Status failure;  // Of the last Step.
  };

  Elector(Store& store, std::string address, Time duration,
          std::function<Time()> clock = LeaseClock);

  // Reads, takes or renews the lease. Returns how long to wait before the next call.
  Time Step();

  // Gives up the lease if it has it, and never takes it again. Later Steps only watch.
  void Resign();

  // A record of this later term has been found. Its own term is over, and its next will be later.
  void Outranked(uint64_t term);

  // Whether nobody else can be leading yet.
  bool Holds(uint64_t term) const;

  Standing standing() const;

  Time poll_interval() const;

 private:
  absl::Status Advance();
  absl::Status Claim(uint64_t term);
  bool IsVacant();
  void Follow(const std::string& leader);

  Store& store_;
  const std::string holder_;
  const std::string address_;
  const Time duration_;
  const std::function<Time()> clock_;

  Lease lease_;         // As last read or written,
  Time seen_since_{};   // and when that version first was.
  bool fresh_ = false;  // The last call to the store was a write that succeeded.
  bool resigned_ = false;

  mutable std::mutex mutex_;
  Standing standing_;
  Time trusted_until_{};
  uint64_t record_term_ = 0;  // The latest given to Outranked.
};

}  // namespace gradcoord::server
