// What a session does with each message from its coordinator.

#include <algorithm>
#include <utility>

#include "gradcoord/client/session.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::client {

using std::chrono::milliseconds;

void Session::OnMessage(v1::CoordinatorMessage message, Time now) {
  last_heard_ = now;
  switch (message.body_case()) {
    case v1::CoordinatorMessage::kJoined:
      return OnJoined(message.joined(), now);
    case v1::CoordinatorMessage::kPulse:
      return OnPulse(message.pulse(), now);
    case v1::CoordinatorMessage::kResult:
      return OnResult(std::move(*message.mutable_result()));
    case v1::CoordinatorMessage::kInquiry:
      return OnInquiry(message.inquiry(), now);
    case v1::CoordinatorMessage::kKeyReply:
      return OnKeyReply(message.key_reply());
    case v1::CoordinatorMessage::kKeyValue:
      return OnKeyValue(std::move(*message.mutable_key_value()));
    case v1::CoordinatorMessage::kAlarm:
      return OnAlarm(message.alarm());
    case v1::CoordinatorMessage::kWarning:
      return OnWarning(message.warning());
    case v1::CoordinatorMessage::kGoodbye:
      return OnGoodbye(message.goodbye(), now);
    case v1::CoordinatorMessage::kRecall:
      return OnRecall(now);
    case v1::CoordinatorMessage::kReceipt: {
      auto echo = std::make_shared<v1::WorkerMessage>();
      *echo->mutable_receipt() = message.receipt();
      return Send(std::move(echo), now);
    }
    case v1::CoordinatorMessage::BODY_NOT_SET:  // From a newer coordinator.
      return;
  }
}

void Session::OnJoined(const v1::Joined& joined, Time now) {
  if (std::exchange(recalled_, false)) {
    if (pending_) Send(pending_, now);
    if (phase_ == Phase::kLeaving) SendLeave(now);
  }
  if (phase_ == Phase::kJoining && joined.epoch() > joined_.epoch()) {
    phase_ = Phase::kMember;
    joined_ = joined;
    if (joined.world_size() == 0) {  // From a coordinator that has no elastic jobs.
      joined_.set_rank(identity_.rank());
      joined_.set_world_size(identity_.world_size());
    }
    groups_.clear();
    memory_ = {};
    epoch_failed_ = false;
    newcomers_ = 0;  // The last Pulse counted those who have just been admitted.
    Finish({});
  }
  lost_since_.reset();
}

void Session::OnPulse(const v1::Pulse& pulse, Time now) {
  const v1::Leadership& met = identity_.leadership();
  if (pulse.leadership().store() == met.store() && pulse.leadership().term() < met.term()) {
    return LoseStream("it has been deposed", now, now);
  }
  if (pulse.has_leadership()) {
    *identity_.mutable_leadership() = pulse.leadership();
  } else {
    identity_.clear_leadership();
  }
  answered_ = true;
  silent_attempts_ = 0;
  newcomers_ = pulse.newcomers();
  if (patient_ && phase_ == Phase::kJoining) deadline_ = now + timeout_;
  lost_since_.reset();  // A coordinator that has taken over may wait long for the other members.
  const auto bounded = [](int64_t us) {
    return std::clamp<Time>(Time(us), milliseconds(1), std::chrono::hours(24 * 365));
  };
  heartbeat_interval_ = bounded(pulse.heartbeat_interval_us());
  silence_timeout_ = bounded(pulse.silence_timeout_us());
  waiting_for_ = pulse.waiting_for();
  failed_attempts_ = 0;
  closed_since_.reset();
  last_trouble_.clear();
  turned_away_ = false;
}

void Session::OnRecall(Time now) {
  recalled_ = true;
  const std::string bytes = memory_.Recall(pending_).SerializeAsString();
  for (size_t sent = 0; sent == 0 || sent < bytes.size(); sent += limits::kReplayPartBytes) {
    auto message = std::make_shared<v1::WorkerMessage>();
    message->mutable_replay()->set_part(bytes.substr(sent, limits::kReplayPartBytes));
    message->mutable_replay()->set_last(sent + limits::kReplayPartBytes >= bytes.size());
    Send(std::move(message), now);
  }
}

void Session::OnResult(v1::Result result) {
  if (!pending_ || !proto::SameRound(result.round(), pending_->contribution().round())) return;
  memory_.AddResult(pending_, result);
  if (result.has_error()) return Finish({proto::Decode(result.error())});
  Finish({.result = std::move(result)});
}

void Session::OnInquiry(const v1::Inquiry& inquiry, Time now) {
  if (!pending_ || !proto::SameRound(inquiry.round(), pending_->contribution().round())) return;
  auto message = std::make_shared<v1::WorkerMessage>();
  *message->mutable_shard_sums()->mutable_round() = inquiry.round();
  if (shard_sums_) shard_sums_(*message->mutable_shard_sums());
  Send(std::move(message), now);
}

void Session::OnKeyReply(const v1::KeyReply& reply) {
  if (!pending_ || !pending_->has_key_request() || reply.id() != pending_->key_request().id()) {
    return;
  }
  if (reply.waiting()) {
    deadline_ = key_deadline_;  // Only now, so that a key which is set is never reported missing.
    return;
  }
  if (reply.has_error()) return Finish({proto::Decode(reply.error())});
  memory_.AddKey(pending_);
  Finish({});
}

void Session::OnKeyValue(v1::KeyValue entry) {
  if (!pending_ || !pending_->has_key_request()) return;
  const v1::KeyRequest& request = pending_->key_request();
  if (request.has_value() || entry.epoch() != request.epoch() || entry.key() != request.key()) {
    return;
  }
  Finish({.value = std::move(*entry.mutable_value())});
}

void Session::OnAlarm(const v1::Alarm& alarm) {
  const v1::RoundId& round = alarm.round();
  if (round.epoch() != joined_.epoch()) return;
  memory_.AddAlarm(alarm);
  if (phase_ != Phase::kMember || epoch_failed_) return;
  GroupState& group = groups_[round.group()];
  if (alarm.scope() == v1::Alarm::SCOPE_ROUND) {
    // A rank that has entered the round is not busy elsewhere, and its call gets the error.
    if (round.sequence() <= std::max(group.entered, group.alarmed)) return;
    group.alarmed = round.sequence();
  } else if (alarm.scope() == v1::Alarm::SCOPE_GROUP) {
    if (std::exchange(group.failed, true)) return;
  } else {
    epoch_failed_ = true;
  }
  output_.failures.push_back(proto::Decode(alarm.error()));
}

void Session::OnWarning(const v1::Warning& warning) {
  Error stall = proto::Decode(warning.stall());
  output_.warnings.push_back(
      {std::move(stall.message), std::move(stall.ranks), warning.first_waiting_rank()});
}

void Session::OnGoodbye(const v1::Goodbye& goodbye, Time now) {
  const Error error = proto::Decode(goodbye.error());
  // An eviction can cross a rejoin on the wire; the rank is then free to claim again.
  const bool crossed = phase_ == Phase::kJoining && error.kind == ErrorKind::kMembershipChanged;
  if (goodbye.has_error() && (error.kind == ErrorKind::kUnavailable || crossed)) {
    following_ = route_.Redirect(goodbye.leader());
    answered_ = false;  // So that the next stream goes elsewhere.
    const bool at_once = following_;
    LoseStream(error.message, now, now);
    if (at_once) retry_at_ = now;
    turned_away_ = true;
    return;
  }
  DropOut(error);
}

}  // namespace gradcoord::client
