#include "gradcoord/client/session.h"

#include <algorithm>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::client {
namespace {

using std::to_string;
using std::chrono::milliseconds;

constexpr Time kFirstBackoff = milliseconds(20);
constexpr Time kLongestBackoff = milliseconds(400);
// A Leave that is lost makes a finished rank look dead, so it is worth a short wait.
constexpr Time kLeaveTimeout = milliseconds(1000);
// With a store, a peer may need this rank's last result from the next leader.
constexpr Time kLingerTimeout = std::chrono::seconds(15);
// For a stream's first reply. It doubles with each try, so that a slow coordinator is not shunned.
constexpr Time kFirstReplyTimeout = milliseconds(1500);
constexpr Time kFirstWaitReport = std::chrono::seconds(2);
// As long as a coordinator gives a closed stream by default.
constexpr Time kHostGrace = milliseconds(500);

std::shared_ptr<v1::WorkerMessage> NewMessage() { return std::make_shared<v1::WorkerMessage>(); }

}  // namespace

Session::Session(v1::Join identity, std::string address, Time timeout, std::optional<int> host_rank,
                 bool patient)
    : identity_(std::move(identity)),
      address_(std::move(address)),
      route_(address_),
      timeout_(timeout),
      host_rank_(host_rank),
      patient_(patient),
      standing_error_{ErrorKind::kUnavailable, "this rank has not joined"} {
  identity_.set_replays(true);
}

void Session::Join(Time now, std::optional<uint64_t> progress) {
  if (phase_ == Phase::kLeaving || phase_ == Phase::kClosed) return Finish({standing_error_});
  phase_ = Phase::kJoining;
  deadline_ = now + timeout_;
  lost_since_.reset();
  waiting_for_.clear();
  told_waiting_for_.clear();
  tell_waiting_at_ = now + kFirstWaitReport;
  progress ? identity_.set_progress(*progress) : identity_.clear_progress();
  if (stream_open_) return SendJoin(now);
  OpenStream(now);
}

void Session::Contribute(v1::Contribution contribution, ShardSumSource shard_sums, Time now) {
  if (phase_ != Phase::kMember) return Finish({standing_error_});
  v1::RoundId& round = *contribution.mutable_round();
  if (round.epoch() != 0 && round.epoch() != joined_.epoch()) {
    return Finish({Error{ErrorKind::kMembershipChanged,
                         "this group or layout ended with epoch " + to_string(round.epoch()) +
                             ", and the job is in epoch " + to_string(joined_.epoch()) +
                             ". Make it again after each rejoin.",
                         {joined_.rank()}}});
  }
  GroupState& group = groups_[round.group()];
  group.entered = contribution.has_open_group() ? 1 : group.entered + 1;
  round.set_epoch(joined_.epoch());
  round.set_sequence(group.entered);
  if (round.group().empty()) MarkBoundary(contribution);

  auto message = NewMessage();
  *message->mutable_contribution() = std::move(contribution);
  if (const size_t bytes = message->ByteSizeLong(); bytes > limits::kRequestBytes) {
    v1::Contribution& oversized = *message->mutable_contribution();
    proto::SetFailure(oversized,
                      oversized.has_declare() ? ErrorKind::kLayout : ErrorKind::kArgument,
                      "its message has " + to_string(bytes) + " bytes; the limit is " +
                          to_string(limits::kRequestBytes));
  }
  shard_sums_ = std::move(shard_sums);
  Start(std::move(message), now);
}

void Session::SetKey(std::string key, std::string value, Time now) {
  auto message = NewMessage();
  message->mutable_key_request()->set_key(std::move(key));
  message->mutable_key_request()->set_value(std::move(value));
  StartKeyCall(std::move(message), now);
}

void Session::GetKey(std::string key, Time timeout, Time now) {
  auto message = NewMessage();
  message->mutable_key_request()->set_key(std::move(key));
  key_deadline_ = now + timeout;
  StartKeyCall(std::move(message), now);
}

std::optional<Answer> Session::TakeAnswer() { return std::exchange(answer_, std::nullopt); }

void Session::Interrupt() {
  if (!pending_ && phase_ != Phase::kJoining) return;
  epoch_failed_ = true;  // The caller knows, so no callback is due.
  DropOut({ErrorKind::kUnavailable,
           "a call on job " + Quote(identity_.job()) +
               " was interrupted, so this rank dropped out of its epoch. Rejoin to go on."});
}

void Session::Leave(Time now) {
  if (phase_ == Phase::kLeaving || phase_ == Phase::kClosed) return;
  standing_error_ = {ErrorKind::kUnavailable, "job " + Quote(identity_.job()) + " is closed"};
  if (pending_ || phase_ == Phase::kJoining) Finish({standing_error_});
  const bool was_member = phase_ == Phase::kMember;
  const bool holds_rank = was_member || (phase_ == Phase::kJoining && stream_open_);
  phase_ = holds_rank ? Phase::kLeaving : Phase::kClosed;
  if (!holds_rank) return;
  const bool lingers = was_member && identity_.has_leadership();
  deadline_ = now + std::max(kLeaveTimeout, lingers ? std::min(timeout_, kLingerTimeout) : Time{});
  SendLeave(now);
}

void Session::OnStreamClosed(const std::string& reason, Time now) {
  stream_open_ = false;
  if (!closed_since_) closed_since_ = now;
  if (host_rank_ && phase_ == Phase::kMember && now - *closed_since_ >= kHostGrace) {
    return DropOut({ErrorKind::kMembershipChanged,
                    "job " + Quote(identity_.job()) + " is over: rank " + to_string(*host_rank_) +
                        " died or exited, and the coordinator that it hosted at " + address_ +
                        " with it. Its own log should say why. To go on, connect again.",
                    {*host_rank_}});
  }
  LoseStream(reason, now, now);
}

void Session::OnTick(Time now) {
  if (phase_ == Phase::kOut || phase_ == Phase::kClosed) return;
  if (deadline_ && now >= *deadline_) {
    if (phase_ != Phase::kMember) return DropOut(Timeout());
    Finish({Error{ErrorKind::kUnavailable, "no rank of job " + Quote(identity_.job()) +
                                               " set the key " +
                                               Quote(pending_->key_request().key()) + " in time"}});
  }
  // Sooner than the coordinator gives up on this rank, so that a new stream can still save it.
  Time patience = silence_timeout_ * 3 / 4;
  if (!answered_ && (route_.size() > 1 || identity_.has_leadership())) {
    patience = std::min(patience, kFirstReplyTimeout * (1 << std::min(silent_attempts_, 3)));
  }
  if (stream_open_ && now - last_heard_ >= patience) {
    // Another coordinator may lead by now.
    if (answered_) route_.Advance();
    silent_attempts_ += answered_ ? 0 : 1;
    LoseStream("it did not answer for " + FormatDuration(now - last_heard_), last_heard_, now);
  }
  if (phase_ == Phase::kMember && lost_since_ && now - *lost_since_ >= timeout_) {
    return DropOut(Timeout());
  }
  if (phase_ == Phase::kJoining) ReportWait(now);
  if (!stream_open_ && now >= retry_at_) OpenStream(now);
  if (stream_open_ && now - last_heartbeat_ >= heartbeat_interval_) {
    auto message = NewMessage();
    message->mutable_heartbeat();
    Send(std::move(message), now);
  }
}

void Session::StartKeyCall(std::shared_ptr<v1::WorkerMessage> message, Time now) {
  if (phase_ != Phase::kMember) return Finish({standing_error_});
  message->mutable_key_request()->set_epoch(joined_.epoch());
  message->mutable_key_request()->set_id(++key_requests_);
  Start(std::move(message), now);
}

void Session::Start(std::shared_ptr<const v1::WorkerMessage> message, Time now) {
  pending_ = std::move(message);
  Send(pending_, now);
}

void Session::Finish(Answer answer) {
  answer_ = std::move(answer);
  pending_ = nullptr;
  shard_sums_ = nullptr;
  if (phase_ != Phase::kLeaving) deadline_.reset();
}

void Session::Send(std::shared_ptr<const v1::WorkerMessage> message, Time now) {
  if (!stream_open_) return;
  // Only a heartbeat is sure of an answer, so nothing else puts the next one off.
  if (message->has_heartbeat() || message->has_join()) last_heartbeat_ = now;
  output_.actions.push_back({Action::Kind::kSend, std::move(message)});
}

void Session::SendJoin(Time now) {
  auto message = NewMessage();
  v1::Join& join = *message->mutable_join() = identity_;
  join.set_epoch(joined_.epoch());
  join.set_run(joined_.run());
  join.set_resume(phase_ != Phase::kJoining);
  Send(std::move(message), now);
}

void Session::SendLeave(Time now) {
  auto message = NewMessage();
  message->mutable_leave()->set_unfinished(leave_requested_);
  Send(std::move(message), now);
}

void Session::OpenStream(Time now) {
  stream_open_ = true;
  answered_ = false;
  recalled_ = false;
  last_heard_ = now;
  identity_.set_attempt(identity_.attempt() + 1);
  output_.actions.push_back({Action::Kind::kOpen});
  SendJoin(now);
  if (pending_) Send(pending_, now);
  if (phase_ == Phase::kLeaving) SendLeave(now);
}

void Session::CloseStream() {
  if (std::exchange(stream_open_, false)) output_.actions.push_back({Action::Kind::kClose});
}

void Session::LoseStream(const std::string& reason, Time since, Time now) {
  CloseStream();
  if (!answered_ && !std::exchange(following_, false)) route_.Advance();
  last_trouble_ = reason;
  turned_away_ = false;
  if (!lost_since_) lost_since_ = since;
  // The first retry is at once, to beat the coordinator's grace. The incarnation spreads the rest.
  const Time backoff = std::min(kFirstBackoff * (1 << std::min(failed_attempts_, 8)),
                                kLongestBackoff / static_cast<int>(route_.size()));
  const auto spread = static_cast<int64_t>(identity_.incarnation() % 256);
  retry_at_ = failed_attempts_++ == 0 ? now : now + backoff / 2 + backoff * spread / 512;
}

void Session::DropOut(const Error& error) {
  CloseStream();
  if (phase_ == Phase::kLeaving) {
    phase_ = Phase::kClosed;
    return;
  }
  if (phase_ == Phase::kMember && !std::exchange(epoch_failed_, true)) {
    output_.failures.push_back(error);
  }
  if (pending_ || phase_ == Phase::kJoining) Finish({error});
  phase_ = Phase::kOut;
  standing_error_ = error;
}

// The boundary is the most step-like call that this process has made, so that the rounds which
// restore or save a job's state are not taken for one.
void Session::MarkBoundary(v1::Contribution& contribution) {
  const int level = contribution.step().mode();
  boundary_level_ = std::max({boundary_level_, level, contribution.has_declare() ? 1 : 0});
  contribution.set_boundary(level == boundary_level_);
  contribution.set_leaving(leave_requested_);
}

void Session::ReportWait(Time now) {
  const std::string wait = last_trouble_.empty() ? waiting_for_ : "a coordinator at " + address_;
  if (now < tell_waiting_at_ || wait.empty() || wait == told_waiting_for_) return;
  told_waiting_for_ = wait;
  tell_waiting_at_ = now + kFirstWaitReport;
  output_.waits.push_back("job " + Quote(identity_.job()) + " waits for " +
                          Printable(wait, limits::kReasonBytes));
}

Error Session::Timeout() const {
  const std::string wait = FormatDuration(timeout_);
  const std::string job = "job " + Quote(identity_.job());
  const std::string trouble =
      last_trouble_.empty() ? "it did not answer" : Printable(last_trouble_, limits::kReasonBytes);
  std::string message;
  if (phase_ != Phase::kJoining) {
    message = job + " lost its coordinator at " + address_ + " for " + wait + ": " + trouble + "." +
              (pending_ && pending_->has_contribution() ? " The round's outcome is unknown." : "");
  } else if (!waiting_for_.empty() && last_trouble_.empty()) {
    message = job + " did not form an epoch within " + wait + ": the coordinator at " + address_ +
              " still waits for " + waiting_for_ +
              (waiting_for_.starts_with("rank") ? " of " + to_string(identity_.world_size()) : "") +
              ". Check that every rank started, with this address and job name.";
  } else {
    message = "could not join " + job + " through a coordinator at " + address_ + " within " +
              wait + ": " + trouble +
              (turned_away_ ? ". Try again, or allow a longer timeout."
                            : ". Check the address, and that `gradcoord serve` runs there.");
  }
  return {ErrorKind::kUnavailable, std::move(message)};
}

}  // namespace gradcoord::client
