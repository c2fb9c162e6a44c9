#include "gradcoord/client/link.h"

#include <algorithm>
#include <utility>

#include "gradcoord/core/text.h"

namespace gradcoord::client {
namespace {

using std::chrono::milliseconds;

constexpr Time kFirstBackoff = milliseconds(20);
constexpr Time kLongestBackoff = milliseconds(400);
// For a stream's first reply. It doubles with each try, so that a slow coordinator is not shunned.
constexpr Time kFirstReplyTimeout = milliseconds(1500);

Time Bounded(int64_t microseconds) {
  return std::clamp<Time>(Time(microseconds), milliseconds(1), std::chrono::hours(24 * 365));
}

}  // namespace

void Link::Open(Time now) {
  open_ = true;
  answered_ = false;
  last_heard_ = now;
  actions_.push_back({Action::Kind::kOpen});
}

void Link::Send(std::shared_ptr<const v1::WorkerMessage> message, Time now) {
  if (!open_) return;
  // Only a heartbeat is sure of an answer, so nothing else puts the next one off.
  if (message->has_heartbeat() || message->has_join()) last_heartbeat_ = now;
  actions_.push_back({Action::Kind::kSend, std::move(message)});
}

void Link::Close() {
  if (std::exchange(open_, false)) actions_.push_back({Action::Kind::kClose});
}

void Link::OnPulse(const v1::Pulse& pulse) {
  answered_ = true;
  heartbeat_interval_ = Bounded(pulse.heartbeat_interval_us());
  silence_timeout_ = Bounded(pulse.silence_timeout_us());
  lost_since_.reset();  // A coordinator that has taken over may wait long for the other members.
  closed_since_.reset();
  failed_attempts_ = 0;
  silent_attempts_ = 0;
  trouble_.clear();
  turned_away_ = false;
}

Time Link::OnClosed(Time now) {
  open_ = false;
  if (!closed_since_) closed_since_ = now;
  return now - *closed_since_;
}

void Link::Lose(const std::string& reason, Time now) {
  if (!answered_) route_.Advance();
  PlanRetry(reason, now, now);
}

void Link::LoseIfSilent(bool has_store, Time now) {
  // Sooner than the coordinator gives up on this rank, so that a new stream can still save it.
  Time patience = silence_timeout_ * 3 / 4;
  if (!answered_ && (route_.size() > 1 || has_store)) {
    patience = std::min(patience, kFirstReplyTimeout * (1 << std::min(silent_attempts_, 3)));
  }
  if (!open_ || now - last_heard_ < patience) return;
  route_.Advance();  // Even if this one has answered, another coordinator may lead by now.
  if (!answered_) ++silent_attempts_;
  PlanRetry("it did not answer for " + FormatDuration(now - last_heard_), last_heard_, now);
}

void Link::OnTurnedAway(const std::string& reason, std::string_view leader, Time now) {
  const bool redirected = route_.Redirect(leader);
  if (!redirected) route_.Advance();
  PlanRetry(reason, now, now);
  if (redirected) retry_at_ = now;
  turned_away_ = true;
}

void Link::PlanRetry(const std::string& reason, Time since, Time now) {
  Close();
  trouble_ = reason;
  turned_away_ = false;
  if (!lost_since_) lost_since_ = since;
  // The first retry is at once, to beat the coordinator's grace. The incarnation spreads the rest.
  const Time backoff = std::min(kFirstBackoff * (1 << std::min(failed_attempts_, 8)),
                                kLongestBackoff / static_cast<int>(route_.size()));
  const auto spread = static_cast<int64_t>(incarnation_ % 256);
  retry_at_ = failed_attempts_++ == 0 ? now : now + backoff / 2 + backoff * spread / 512;
}

}  // namespace gradcoord::client
