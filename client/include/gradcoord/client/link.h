#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gradcoord/client/route.h"
#include "gradcoord/core/time.h"
#include "gradcoord/v1/stream.pb.h"

namespace gradcoord::client {

// A worker's streams to its coordinator, one after another: where the next goes and when, and when
// a silent one is given up. It knows nothing of epochs or calls. Its Session owns it. Not
// thread-safe.
//
// At most one stream is open. What is sent while none is, is dropped.
class Link {
 public:
  struct Action {
    // After kClose, or Session::OnStreamClosed, the old stream's events must not be passed in.
    enum class Kind { kOpen, kSend, kClose };
    Kind kind;
    std::shared_ptr<const v1::WorkerMessage> message;
  };

  // It appends what it wants done to `actions`. `incarnation` spreads the workers' retries.
  Link(std::string_view addresses, uint64_t incarnation, std::vector<Action>& actions)
      : route_(addresses), incarnation_(incarnation), actions_(actions) {}

  Route::Target target() const { return route_.target(); }  // Of the last kOpen.
  bool open() const { return open_; }
  const std::optional<Time>& lost_since() const { return lost_since_; }  // While none works.
  // Why the last stream ended; empty once one is answered.
  const std::string& trouble() const { return trouble_; }
  bool turned_away() const { return turned_away_; }  // The coordinator itself ended it.

  bool RetryIsDue(Time now) const { return !open_ && now >= retry_at_; }
  void Open(Time now);
  void Send(std::shared_ptr<const v1::WorkerMessage> message, Time now);
  bool HeartbeatIsDue(Time now) const {
    return open_ && now - last_heartbeat_ >= heartbeat_interval_;
  }
  Time heartbeat_interval() const { return heartbeat_interval_; }
  void Close();

  void OnHeard(Time now) { last_heard_ = now; }
  void OnPulse(const v1::Pulse& pulse);
  void ForgetLoss() { lost_since_.reset(); }

  // The stream was closed from outside. Returns for how long every stream has been.
  Time OnClosed(Time now);

  // These close the stream if it is open, and choose the address and the time of the next.
  void Lose(const std::string& reason, Time now);
  void LoseIfSilent(bool has_store, Time now);
  void OnTurnedAway(const std::string& reason, std::string_view leader, Time now);

 private:
  void PlanRetry(const std::string& reason, Time since, Time now);

  Route route_;
  uint64_t incarnation_;
  std::vector<Action>& actions_;

  bool open_ = false;
  bool answered_ = false;  // The stream has had a Pulse.
  Time last_heard_{};
  Time last_heartbeat_{};
  Time heartbeat_interval_ = std::chrono::seconds(1);
  Time silence_timeout_ = std::chrono::seconds(10);

  std::optional<Time> lost_since_;
  std::optional<Time> closed_since_;
  Time retry_at_{};
  int failed_attempts_ = 0;
  int silent_attempts_ = 0;
  std::string trouble_;
  bool turned_away_ = false;
};

}  // namespace gradcoord::client
