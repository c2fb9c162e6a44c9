#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "budget.h"
#include "gradcoord/server/config.h"
#include "progress/stall_watch.h"
#include "rounds/group.h"
#include "rounds/key_store.h"
#include "rounds/roster.h"
#include "takeover/recovery.h"

namespace gradcoord::server {

// A job while its members stay the same: their groups, their keys, and the failure that ends it.
// CurrentEpoch owns it. Not thread-safe.
//
// The group of all ranks always exists. The first failure stands: it fails every group, and every
// rank is told of it, again on each new stream.
class Epoch {
 public:
  static constexpr size_t kMaxGroups = 16384;

  Epoch(Roster roster, const Config& config, Budget& budget);
  Epoch(const Epoch&) = delete;
  Epoch& operator=(const Epoch&) = delete;

  Roster& roster() { return roster_; }
  const Roster& roster() const { return roster_; }
  const Error* failure() const { return failure_.get(); }

  bool over() const { return failure_ != nullptr || roster_.turnover.ending; }
  uint64_t rounds() const { return groups_.begin()->second.sequence() - 1; }  // Of all ranks.

  // Continues a new epoch from what its members replayed. What cannot be used is left out, and the
  // error tells of some of it.
  std::optional<Error> Restore(const Recovery& recovery, Time now);

  // These take a rank that is present, and a message that names this epoch.
  void Contribute(int rank, const v1::Contribution& contribution, Time now);
  void AddShardSums(int rank, const v1::ShardSums& sums, Time now);
  void HandleKey(int rank, const v1::KeyRequest& request) { keys_.Handle(rank, request, world()); }
  void Leave(int rank, Time now);

  // Gives the rank a new stream, and repeats the alarms that the old one may have lost.
  void Attach(int rank, StreamId stream);

  // Returns the ranks that hang, if it has just failed for them.
  std::vector<int> Tick(Time now);

  // Fails every group that has not failed already, and tells every rank.
  void Fail(Error error, Time now);

  // Adds groups to `status` while `room` bytes remain.
  void ReportGroups(Time now, size_t& room, v1::JobStatus& status) const;
  // The same, for who holds the job up, who is slow, and their stacks.
  void ReportProgress(bool all_stacks, Time now, size_t& room, v1::JobStatus& status) const;

 private:
  Group& world() { return groups_.begin()->second; }
  // Sees to it that the contribution's group exists and has the rank, or says why it cannot.
  std::optional<Error> Admit(int rank, const v1::Contribution& contribution);
  std::optional<Error> AddGroup(const std::string& name, const std::vector<int>& ranks);
  Error PastTheBoundary() const;
  void FollowUp(Time now);
  void ReleaseKeyWaiters();

  Roster roster_;
  const Config& config_;
  Budget& budget_;
  std::map<std::string, Group> groups_;  // The empty name comes first.
  KeyStore keys_;
  StallWatch stalls_{roster_, config_};
  uint64_t world_sequence_ = 0;  // When the waits for keys were last looked at.
  std::shared_ptr<const Error> failure_;
};

}  // namespace gradcoord::server
