#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "operations/operation.h"

namespace gradcoord::server {

// How far each member of a group has come, and whom its open round still lacks. A member is an
// index into the group's ranks. Its Group owns it. Not thread-safe.
//
// The counts are kept as members come and go, so that a contribution costs the same in a group of
// any size. They, and the lists of ranks, mean nothing while no round is open.
class Members {
 public:
  struct Member {
    uint64_t entered = 0;    // The last round that it contributed to,
    size_t fingerprint = 0;  // and a hash of that contribution.
    bool missing = true;     // The open round awaits its contribution, or its shard sums.
  };

  explicit Members(GroupContext& group) : group_(group), members_(group.ranks.size()) {}

  int size() const { return static_cast<int>(members_.size()); }
  Member& operator[](int member) { return members_[member]; }
  const Member& operator[](int member) const { return members_[member]; }
  bool Has(int rank) const;
  int IndexOf(int rank) const;

  // Adds these ranks to the group's. Returns whether any was new.
  bool Admit(std::span<const int> ascending);

  // The earliest round that a member may still ask for, or `next` if that is earlier.
  uint64_t OldestWanted(uint64_t next) const;

  void AwaitAll();  // A round opens, or asks for the shard sums.
  void OnArrival(int member);
  void OnMissingMemberLeft() { ++gone_; }

  size_t missing() const { return missing_; }
  size_t gone() const { return gone_; }  // Those of the missing that have left.
  std::vector<int> MissingRanks() const;
  std::vector<int> GoneRanks() const;
  std::vector<int> WaitingRanks() const;

 private:
  void Count();
  bool HasLeft(int member) const;
  template <typename Test>
  std::vector<int> RanksWhere(const Test& test) const;

  GroupContext& group_;
  std::vector<Member> members_;
  size_t missing_ = 0;
  size_t gone_ = 0;
};

}  // namespace gradcoord::server
