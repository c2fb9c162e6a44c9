#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "gradcoord/v1/stream.pb.h"

namespace gradcoord::client {

// Fills in a step's shard sums, if the coordinator asks for them before the step's call ends.
using ShardSumSource = std::function<void(v1::ShardSums&)>;

// How a call ended: with the coordinator's reply, which for a join is empty, or with a status that
// carries an Error.
using Answer = absl::StatusOr<v1::CoordinatorMessage>;

// The one call that a worker waits in, which replies belong to it, and then its answer. Its Session
// owns it. Not thread-safe.
//
// The message does not change until the call ends, because the coordinator knows a retry by its
// bytes. A reply to an earlier call belongs to none.
class PendingCall {
 public:
  // Null between calls, and during a join.
  const std::shared_ptr<const v1::WorkerMessage>& message() const { return message_; }

  void StartRound(v1::Contribution contribution, ShardSumSource shard_sums);
  void StartKeyRequest(v1::KeyRequest request);  // It gives the id.

  bool IsFor(const v1::RoundId& round) const;
  bool IsFor(const v1::CoordinatorMessage& reply) const;  // A Result, a KeyReply or a KeyValue.

  // The reply to an inquiry about its round.
  std::shared_ptr<const v1::WorkerMessage> ShardSums() const;

  void Finish(Answer answer);
  std::optional<Answer> TakeAnswer();

 private:
  std::shared_ptr<const v1::WorkerMessage> message_;
  ShardSumSource shard_sums_;
  uint64_t key_requests_ = 0;
  std::optional<Answer> answer_;
};

}  // namespace gradcoord::client
