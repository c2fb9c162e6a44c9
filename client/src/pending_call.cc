#include "gradcoord/client/pending_call.h"

#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::client {

void PendingCall::StartRound(v1::Contribution contribution, ShardSumSource shard_sums) {
  auto message = std::make_shared<v1::WorkerMessage>();
  *message->mutable_contribution() = std::move(contribution);
  if (const size_t bytes = message->ByteSizeLong(); bytes > limits::kRequestBytes) {
    v1::Contribution& oversized = *message->mutable_contribution();
    proto::SetFailure(oversized,
                      oversized.has_declare() ? ErrorKind::kLayout : ErrorKind::kArgument,
                      "its message has " + std::to_string(bytes) + " bytes; the limit is " +
                          std::to_string(limits::kRequestBytes));
  }
  message_ = std::move(message);
  shard_sums_ = std::move(shard_sums);
}

void PendingCall::StartKeyRequest(v1::KeyRequest request) {
  request.set_id(++key_requests_);
  auto message = std::make_shared<v1::WorkerMessage>();
  *message->mutable_key_request() = std::move(request);
  message_ = std::move(message);
}

bool PendingCall::IsFor(const v1::RoundId& round) const {
  return message_ && proto::SameRound(round, message_->contribution().round());
}

bool PendingCall::IsFor(const v1::CoordinatorMessage& reply) const {
  if (reply.has_result()) return IsFor(reply.result().round());
  if (!message_ || !message_->has_key_request()) return false;
  const v1::KeyRequest& request = message_->key_request();
  if (reply.has_key_reply()) return reply.key_reply().id() == request.id();
  const v1::KeyValue& entry = reply.key_value();
  return !request.has_value() && entry.epoch() == request.epoch() && entry.key() == request.key();
}

std::shared_ptr<const v1::WorkerMessage> PendingCall::ShardSums() const {
  auto reply = std::make_shared<v1::WorkerMessage>();
  *reply->mutable_shard_sums()->mutable_round() = message_->contribution().round();
  if (shard_sums_) shard_sums_(*reply->mutable_shard_sums());
  return reply;
}

void PendingCall::Finish(Answer answer) {
  answer_ = std::move(answer);
  message_ = nullptr;
  shard_sums_ = nullptr;
}

std::optional<Answer> PendingCall::TakeAnswer() { return std::exchange(answer_, std::nullopt); }

}  // namespace gradcoord::client
