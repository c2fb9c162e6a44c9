#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "budget.h"
#include "gradcoord/core/error.h"
#include "gradcoord/v1/stream.pb.h"

namespace gradcoord::server {

// What all the members together know of one group.
struct RecalledGroup {
  struct Member {
    uint64_t answered = 0;  // The last round whose result it has.
    std::map<uint64_t, v1::Declare> layouts;
    std::optional<v1::Contribution> pending;  // A Declare.
  };

  std::set<int> ranks;
  std::map<uint64_t, v1::Result> results;  // By sequence.
  std::map<int, Member> members;           // By rank.
  std::vector<uint64_t> layout_order;      // One member's, least recently used first.
  std::optional<Error> failure;
};

// Collects what the members of an epoch replay to a coordinator that has taken it over.
// CurrentEpoch owns it until the epoch is rebuilt. Not thread-safe.
//
// Nothing of a member's memory is used until all of it has come and has been checked.
class Recovery {
 public:
  struct Key {
    int rank;
    std::string value;
  };

  Recovery(int world_size, std::set<int> owing, Budget& budget)
      : world_size_(world_size), owing_(std::move(owing)), budget_(budget), memory_(budget) {}

  // The ranks that have yet to replay.
  const std::set<int>& owing() const { return owing_; }
  void Excuse(int rank);
  void Restart(int rank) { parts_.erase(rank); }  // It has a new stream.

  // Says why the rank's memory cannot be used, or nothing.
  std::optional<Error> Add(int rank, const v1::Replay& replay);

  void Fail(Error error);  // The first stands.

  const std::map<std::string, RecalledGroup>& groups() const { return groups_; }
  const std::map<std::string, Key>& keys() const { return keys_; }
  const std::optional<Error>& failure() const { return failure_; }
  bool ending() const { return ending_; }

 private:
  struct Parts {
    std::string bytes;
    Reservation memory;
  };

  std::optional<Error> Check(int rank, const v1::Memory& memory) const;
  size_t Merge(int rank, v1::Memory::Group group);  // Returns the bytes that it kept.

  int world_size_;
  std::set<int> owing_;
  Budget& budget_;
  Reservation memory_;
  std::map<int, Parts> parts_;
  std::map<std::string, RecalledGroup> groups_;
  std::map<std::string, Key> keys_;
  std::optional<Error> failure_;
  bool ending_ = false;
};

}  // namespace gradcoord::server
