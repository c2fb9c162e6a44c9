#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "history/job_history.h"
#include "progress/pace.h"
#include "progress/reports.h"
#include "streams.h"

namespace gradcoord::server {

class Group;

// Where a rank runs.
struct Process {
  std::string host;
  int64_t pid = 0;

  std::string ToString() const;  // "node-a, pid 12"
};

// A rank as one epoch sees it.
struct Peer {
  enum class State { kPresent, kLeft, kLost, kRejoining };

  Process process;
  std::optional<StreamId> stream;
  State state = State::kPresent;

  // The last round that it entered, and whether it still waits there.
  const Group* last_group = nullptr;
  uint64_t last_sequence = 0;
  const char* last_call = "";
  bool waiting = false;

  // The first failure of a group that it is in: the likely reason if it then goes away.
  std::shared_ptr<const Error> failure;
};

// Planned changes of an epoch's members.
struct Turnover {
  bool elastic = false;
  int newcomers = 0;
  bool draining = false;
  std::vector<int> leaving;  // The ranks that asked to go, at the boundary.
  bool ending = false;       // A boundary has said so.
  // A round has found that the epoch cannot go on, as when it needs a member that was free to go.
  std::optional<Error> failure;
};

// The ranks of one epoch: how to reach them, and how to name them in a message. Its Epoch owns it.
// Not thread-safe.
//
// A rank waits in at most one round, over all groups. One that is no longer present never is again.
class Roster {
 public:
  // No rank has a stream yet.
  Roster(const v1::JobRecord& record, Streams& streams, JobHistory& job_history, Budget& budget);

  const std::string& job() const { return job_; }
  uint64_t epoch() const { return epoch_; }
  int size() const { return static_cast<int>(peers_.size()); }
  Peer& operator[](int rank) { return peers_[rank]; }
  const Peer& operator[](int rank) const { return peers_[rank]; }
  Streams& streams() { return streams_; }
  std::vector<int> Ranks(Peer::State state) const;

  // These log, and tell those who watch.
  void ReportFailure(const Error& error);
  void ReportWarning(const Error& warning);

  // Dropped if the rank has no stream: it asks again on its next one.
  void Send(int rank, Message message);

  // "rank 0 (node-a, pid 12) and rank 1 (node-b, pid 40)". Of many ranks, one is given in full.
  std::string Name(std::span<const int> ascending) const;
  std::string Name(int rank) const { return Name({&rank, 1}); }

  // A sentence on the last round that `rank` entered.
  std::string LastSeen(int rank) const;

  // A sentence on the failure that `rank` had met before it went away; empty if none.
  std::string EarlierFailure(int rank) const;

  // The error that ends the epoch. `what` follows the names of `ranks`, if there are any.
  Error EpochOver(const std::vector<int>& ranks, const std::string& what) const;

  std::optional<v1::Straggler> Straggler() const;  // The worst, while any is named.

  JobHistory& history;
  Reports reports;
  Pace pace;
  Turnover turnover;
  uint64_t rounds_ended = 0;  // In all groups.

 private:
  std::string job_;
  uint64_t epoch_;
  std::vector<Peer> peers_;
  Streams& streams_;
};

}  // namespace gradcoord::server
