#include "gradcoord/client/session.h"

#include <algorithm>
#include <utility>

#include "gradcoord/client/status.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::client {
namespace {

using std::to_string;
using std::chrono::milliseconds;

// A Leave that is lost makes a finished rank look dead, so it is worth a short wait.
constexpr Time kLeaveTimeout = milliseconds(1000);
// With a store, a peer may need this rank's last result from the next leader.
constexpr Time kLingerTimeout = std::chrono::seconds(15);
constexpr Time kFirstWaitReport = std::chrono::seconds(2);
// As long as a coordinator gives a closed stream by default.
constexpr Time kHostGrace = milliseconds(500);
constexpr Time kPollInterval = milliseconds(20);

std::shared_ptr<v1::WorkerMessage> NewMessage() { return std::make_shared<v1::WorkerMessage>(); }

}  // namespace

Session::Session(v1::Join identity, std::string address, Time timeout, std::optional<int> host_rank,
                 bool patient, Reporter* reporter)
    : identity_(std::move(identity)),
      address_(std::move(address)),
      timeout_(timeout),
      host_rank_(host_rank),
      patient_(patient),
      reporter_(reporter) {}

void Session::Join(Time now, std::optional<uint64_t> progress) {
  if (phase_ == Phase::kLeaving || phase_ == Phase::kClosed) return Fail(standing_error_);
  phase_ = Phase::kJoining;
  if (!first_joined_at_) first_joined_at_ = now;
  deadline_ = now + timeout_;
  link_.ForgetLoss();
  waiting_for_.clear();
  told_waiting_for_.clear();
  tell_waiting_at_ = now + kFirstWaitReport;
  progress ? identity_.set_progress(*progress) : identity_.clear_progress();
  if (link_.open()) return SendJoin(now);
  OpenStream(now);
}

void Session::Contribute(v1::Contribution contribution, ShardSumSource shard_sums, Time now) {
  if (phase_ != Phase::kMember) return Fail(standing_error_);
  v1::RoundId& round = *contribution.mutable_round();
  if (round.epoch() != 0 && round.epoch() != joined_.epoch()) {
    return Fail({ErrorKind::kMembershipChanged,
                 "this group or layout ended with epoch " + to_string(round.epoch()) +
                     ", and the job is in epoch " + to_string(joined_.epoch()) +
                     ". Make it again after each rejoin.",
                 {joined_.rank()}});
  }
  round.set_epoch(joined_.epoch());
  order_.Enter(contribution);
  if (round.group().empty()) contribution.set_leaving(leave_requested_);
  if (reporter_ != nullptr)
    reporter_->BeginCall(contribution.has_step() ? contribution.mutable_step() : nullptr);
  call_.StartRound(std::move(contribution), std::move(shard_sums));
  link_.Send(call_.message(), now);
}

void Session::Stamp(v1::Step& step) const {
  if (reporter_ == nullptr) return;
  reporter_->BeginCall(&step);
  reporter_->EndCall(/*succeeded=*/true);
}

void Session::RequestKey(std::string key, std::optional<std::string> value, Time timeout,
                         Time now) {
  if (phase_ != Phase::kMember) return Fail(standing_error_);
  v1::KeyRequest request;
  request.set_epoch(joined_.epoch());
  request.set_key(std::move(key));
  if (value) request.set_value(*std::move(value));
  key_deadline_ = now + timeout;
  if (reporter_ != nullptr) reporter_->BeginCall(nullptr);
  call_.StartKeyRequest(std::move(request));
  link_.Send(call_.message(), now);
}

void Session::Interrupt() {
  if (!call_.message() && phase_ != Phase::kJoining) return;
  DropOut({ErrorKind::kUnavailable,
           "a call on job " + Quote(identity_.job()) +
               " was interrupted, so this rank dropped out of its epoch. Rejoin to go on."},
          /*caller_knows=*/true);
}

void Session::Leave(Time now, std::optional<v1::Failure> failure) {
  if (phase_ == Phase::kLeaving || phase_ == Phase::kClosed) return;
  last_words_ = std::move(failure);
  standing_error_ = {ErrorKind::kUnavailable, "job " + Quote(identity_.job()) + " is closed"};
  if (call_.message() || phase_ == Phase::kJoining) Fail(standing_error_);
  const bool was_member = phase_ == Phase::kMember;
  const bool holds_rank = was_member || (phase_ == Phase::kJoining && link_.open());
  phase_ = holds_rank ? Phase::kLeaving : Phase::kClosed;
  if (!holds_rank) return;
  const bool lingers = was_member && identity_.has_leadership();
  deadline_ = now + std::max(kLeaveTimeout, lingers ? std::min(timeout_, kLingerTimeout) : Time{});
  SendLeave(now);
}

void Session::OnMessage(v1::CoordinatorMessage message, Time now) {
  link_.OnHeard(now);
  switch (message.body_case()) {
    case v1::CoordinatorMessage::kJoined:
      return OnJoined(message.joined(), now);
    case v1::CoordinatorMessage::kPulse:
      return OnPulse(message.pulse(), now);
    case v1::CoordinatorMessage::kResult:
    case v1::CoordinatorMessage::kKeyReply:
    case v1::CoordinatorMessage::kKeyValue:
      return OnReply(std::move(message));
    case v1::CoordinatorMessage::kInquiry:
      if (call_.IsFor(message.inquiry().round())) link_.Send(call_.ShardSums(), now);
      return;
    case v1::CoordinatorMessage::kAlarm:
      return OnAlarm(message.alarm());
    case v1::CoordinatorMessage::kWarning:
      return OnWarning(message.warning());
    case v1::CoordinatorMessage::kGoodbye:
      return OnGoodbye(message.goodbye(), now);
    case v1::CoordinatorMessage::kRecall:
      return OnRecall(now);
    case v1::CoordinatorMessage::kReceipt: {
      auto echo = NewMessage();
      *echo->mutable_receipt() = message.receipt();
      return link_.Send(std::move(echo), now);
    }
    case v1::CoordinatorMessage::BODY_NOT_SET:  // From a newer coordinator.
      return;
  }
}

void Session::OnStreamClosed(const std::string& reason, Time now) {
  const Time closed_for = link_.OnClosed(now);
  if (host_rank_ && phase_ == Phase::kMember && closed_for >= kHostGrace) {
    return DropOut({ErrorKind::kMembershipChanged,
                    "job " + Quote(identity_.job()) + " is over: rank " + to_string(*host_rank_) +
                        " died or exited, and the coordinator that it hosted at " + address_ +
                        " with it. Its own log should say why. To go on, connect again.",
                    {*host_rank_}});
  }
  link_.Lose(reason, now);
}

void Session::OnRefused(const std::string& why) {
  DropOut({ErrorKind::kAuth, Printable(why, limits::kErrorBytes)});
}

void Session::OnTick(Time now) {
  if (phase_ == Phase::kOut || phase_ == Phase::kClosed) return;
  if (deadline_ && now >= *deadline_) {
    if (phase_ != Phase::kMember) return DropOut(Timeout());
    Fail({ErrorKind::kUnavailable, "no rank of job " + Quote(identity_.job()) + " set the key " +
                                       Quote(call_.message()->key_request().key()) + " in time"});
  }
  link_.LoseIfSilent(identity_.has_leadership(), now);
  if (reconnecting() && now - *link_.lost_since() >= timeout_) return DropOut(Timeout());
  if (phase_ == Phase::kJoining) ReportWait(now);
  if (link_.RetryIsDue(now)) OpenStream(now);
  SendHeartbeatIfDue(now);
}

void Session::SendHeartbeatIfDue(Time now) {
  const bool reports = reporter_ != nullptr && phase_ == Phase::kMember && link_.open();
  bool has_news = false;
  if (reports && now >= next_poll_) {
    next_poll_ = now + kPollInterval;
    has_news = reporter_->Poll(link_.heartbeat_interval(), output_.looks);
  }
  if (!has_news && !link_.HeartbeatIsDue(now)) return;
  auto message = NewMessage();
  v1::Heartbeat& heartbeat = *message->mutable_heartbeat();
  if (reports) reporter_->Report(joined_.epoch(), heartbeat);
  link_.Send(std::move(message), now);
}

void Session::Finish(Answer answer) {
  if (reporter_ != nullptr) reporter_->EndCall(answer.ok());
  call_.Finish(std::move(answer));
  if (phase_ != Phase::kLeaving) deadline_.reset();
}

void Session::Fail(const Error& error) { Finish(ToStatus(error)); }

void Session::OpenStream(Time now) {
  link_.Open(now);
  recalled_ = false;
  identity_.set_attempt(identity_.attempt() + 1);
  SendJoin(now);
  RepeatCall(now);
}

void Session::SendJoin(Time now) {
  auto message = NewMessage();
  v1::Join& join = *message->mutable_join() = identity_;
  join.set_epoch(joined_.epoch());
  join.set_run(joined_.run());
  join.set_resume(phase_ != Phase::kJoining);
  if (join.max_workers() != 0) join.set_rank(joined_.rank());
  if (join.has_age_us())
    join.set_age_us(join.age_us() + (now - first_joined_at_.value_or(now)).count());
  link_.Send(std::move(message), now);
}

void Session::SendLeave(Time now) {
  auto message = NewMessage();
  // A drained worker that closes at its boundary has not seen the job's end.
  const bool is_sent_away = leave_requested_ || (drained_ && ending());
  message->mutable_leave()->set_unfinished(is_sent_away || last_words_);
  message->mutable_leave()->set_finishes_job(marked_finished_);
  if (last_words_) *message->mutable_leave()->mutable_failure() = *last_words_;
  link_.Send(std::move(message), now);
}

void Session::RepeatCall(Time now) {
  if (call_.message()) link_.Send(call_.message(), now);
  if (phase_ == Phase::kLeaving) SendLeave(now);
}

void Session::DropOut(const Error& error, bool caller_knows) {
  link_.Close();
  if (phase_ == Phase::kLeaving) {
    phase_ = Phase::kClosed;
    return;
  }
  if (phase_ == Phase::kMember && !caller_knows && !memory_.failed()) {
    output_.failures.push_back(error);
  }
  if (call_.message() || phase_ == Phase::kJoining) Fail(error);
  phase_ = Phase::kOut;
  standing_error_ = error;
}

void Session::ReportWait(Time now) {
  const std::string wait = link_.trouble().empty() ? waiting_for_ : "a coordinator at " + address_;
  if (now < tell_waiting_at_ || wait.empty() || wait == told_waiting_for_) return;
  told_waiting_for_ = wait;
  tell_waiting_at_ = now + kFirstWaitReport;
  output_.waits.push_back("job " + Quote(identity_.job()) + " waits for " +
                          Printable(wait, limits::kReasonBytes) + NamingHint());
}

// Workers that name no job may have been given different names, and then wait for each other.
std::string Session::NamingHint() const {
  const bool too_few =
      waiting_for_.starts_with("rank") || waiting_for_.find("min_workers=") != std::string::npos;
  if (!identity_.has_age_us() || joined_.epoch() > 0 || !too_few || !link_.trouble().empty()) {
    return "";
  }
  return " (if the others show another job's name, give all the same one, as with GRADCOORD_JOB)";
}

Error Session::Timeout() const {
  const std::string wait = FormatDuration(timeout_);
  const std::string job = "job " + Quote(identity_.job());
  const std::string trouble = link_.trouble().empty()
                                  ? "it did not answer"
                                  : Printable(link_.trouble(), limits::kReasonBytes);
  std::string message;
  if (phase_ != Phase::kJoining) {
    message =
        job + " lost its coordinator at " + address_ + " for " + wait + ": " + trouble + "." +
        (call_.message() && call_.message()->has_contribution() ? " The round's outcome is unknown."
                                                                : "");
  } else if (!waiting_for_.empty() && link_.trouble().empty()) {
    message = job + " did not form an epoch within " + wait + ": the coordinator at " + address_ +
              " still waits for " + waiting_for_ +
              (waiting_for_.starts_with("rank") ? " of " + to_string(identity_.world_size()) : "") +
              NamingHint() + ". Check that every rank started, with this address and job name.";
  } else {
    message = "could not join " + job + " through a coordinator at " + address_ + " within " +
              wait + ": " + trouble +
              (link_.turned_away() ? ". Try again, or allow a longer timeout."
                                   : ". Check the address, and that `gradcoord serve` runs there.");
  }
  return {ErrorKind::kUnavailable, std::move(message)};
}

void Session::OnJoined(const v1::Joined& joined, Time now) {
  if (std::exchange(recalled_, false)) RepeatCall(now);
  if (phase_ == Phase::kJoining && joined.epoch() > joined_.epoch()) {
    phase_ = Phase::kMember;
    joined_ = joined;
    if (identity_.max_workers() != 0) {
      identity_.mutable_latest()->set_number(joined.epoch());
      identity_.mutable_latest()->set_members(joined.world_size());
    }
    order_.StartEpoch();
    if (reporter_ != nullptr)
      reporter_->BeginEpoch(joined.ranks_on_machine() == joined.world_size());
    memory_ = {};
    newcomers_ = 0;  // The last Pulse counted those who have just been admitted.
    Finish(v1::CoordinatorMessage());
  }
  link_.ForgetLoss();
}

void Session::OnPulse(const v1::Pulse& pulse, Time now) {
  const v1::Leadership& met = identity_.leadership();
  if (pulse.leadership().store() == met.store() && pulse.leadership().term() < met.term()) {
    return link_.Lose("it has been deposed", now);
  }
  if (pulse.has_leadership()) {
    *identity_.mutable_leadership() = pulse.leadership();
  } else {
    identity_.clear_leadership();
  }
  link_.OnPulse(pulse);
  if (pulse.has_latest()) *identity_.mutable_latest() = pulse.latest();
  newcomers_ = pulse.newcomers();
  drained_ = pulse.drained();
  if (pulse.wants_stack() && reporter_ != nullptr) reporter_->WantStack();
  waiting_for_ = pulse.waiting_for();
  if (patient_ && phase_ == Phase::kJoining) deadline_ = now + timeout_;
}

void Session::OnRecall(Time now) {
  recalled_ = true;
  const std::string bytes = memory_.Recall(call_.message().get()).SerializeAsString();
  for (size_t sent = 0; sent == 0 || sent < bytes.size(); sent += limits::kReplayPartBytes) {
    auto message = NewMessage();
    message->mutable_replay()->set_part(bytes.substr(sent, limits::kReplayPartBytes));
    message->mutable_replay()->set_last(sent + limits::kReplayPartBytes >= bytes.size());
    link_.Send(std::move(message), now);
  }
}

void Session::OnReply(v1::CoordinatorMessage reply) {
  if (!call_.IsFor(reply)) return;
  if (reply.key_reply().waiting()) {
    deadline_ = key_deadline_;  // Only now, so that a key which is set is never reported missing.
    return;
  }
  if (reply.has_result()) memory_.AddResult(call_.message()->contribution(), reply.result());
  if (reply.result().has_error()) return Fail(proto::Decode(reply.result().error()));
  if (reply.key_reply().has_error()) return Fail(proto::Decode(reply.key_reply().error()));
  if (reply.has_key_reply()) memory_.AddKey(call_.message()->key_request());
  Finish(std::move(reply));
}

// Nothing is news after the epoch has failed.
void Session::OnAlarm(const v1::Alarm& alarm) {
  if (alarm.round().epoch() != joined_.epoch()) return;
  const bool news = alarm.scope() == v1::Alarm::SCOPE_ROUND
                        ? !memory_.failed() && order_.OnAlarm(alarm.round())
                        : memory_.AddFailure(alarm);
  if (news && phase_ == Phase::kMember) output_.failures.push_back(proto::Decode(alarm.error()));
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
    return link_.OnTurnedAway(error.message, goodbye.leader(), now);
  }
  DropOut(error);
}

}  // namespace gradcoord::client
