#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "gradcoord/core/error.h"
#include "gradcoord/v1/stream.pb.h"

namespace gradcoord::client {

// Fills in a step's shard sums, if the coordinator asks for them before the step's call ends.
using ShardSumSource = std::function<void(v1::ShardSums&)>;

// How a call ended.
struct Answer {
  std::optional<Error> error;
  v1::Result result;  // Of a round.
  std::string value;  // Of a key.
};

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
  bool IsFor(const v1::KeyReply& reply) const;
  bool IsFor(const v1::KeyValue& entry) const;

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
