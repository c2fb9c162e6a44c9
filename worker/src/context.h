#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradcoord/client/connection.h"
#include "gradcoord/core/spikes.h"
#include "gradcoord/worker/channel.h"
#include "queue/relay.h"

namespace gradcoord::worker {

// What a job's handles share, and own together. Any thread may use it: the connection has a lock of
// its own, and `groups_mutex` guards `groups` and `spikes`.
struct Context {
  std::atomic<std::shared_ptr<void>> kept;  // Until the job is closed. It outlives the connection.
  std::shared_ptr<client::Connection> connection;
  std::optional<int> threads_override;
  const std::shared_ptr<Relay> relay = std::make_shared<Relay>();
  Relay::Hook interrupted;  // The user's.

  std::mutex groups_mutex;
  std::map<std::string, std::pair<uint64_t, std::vector<int>>> groups;  // Epoch and ranks, by name.

  struct Spikes {
    uint64_t epoch = 0;
    size_t taken = 0;  // In that epoch.
    std::vector<std::shared_ptr<SpikeHistory>> histories;
  };
  std::map<std::string, Spikes> spikes;  // By the group's name.

  int Threads() const;

  // For a layout, which ends with its epoch. The first of a group's to ask in an epoch gets the
  // history of the first that asked in the epoch before, and so on.
  std::shared_ptr<SpikeHistory> TakeSpikeHistory(const std::string& group, uint64_t epoch);

  // Wait for that queued round, or for all. Every other call of the connection's does so first, as
  // all ranks must make their rounds in one order. The second gives up after a while.
  void AwaitQueued(std::shared_ptr<QueuedRound> round = nullptr) const;
  void StopQueued(const std::string& reason, std::shared_ptr<QueuedRound> round = nullptr) const;
};

// One round on the channel's group.
absl::StatusOr<v1::Result> RunRound(const Channel& channel, v1::Contribution contribution,
                                    client::ShardSumSource shard_sums = {});

// The same, with a user's tag, which fails the round if it is malformed.
absl::StatusOr<v1::Result> RunTagged(const Channel& channel, v1::Contribution contribution,
                                     std::string_view tag);

// Fails the channel's next round for every member, and returns that round's error.
absl::Status FailRound(const Channel& channel, ErrorKind kind, const std::string& reason,
                       FailureSource source = FailureSource::kOwn);

// For an answer that does not fit the call.
absl::Status MalformedReply(const char* call);

}  // namespace gradcoord::worker
