#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gradcoord/client/link.h"
#include "gradcoord/client/memory.h"
#include "gradcoord/client/pending_call.h"
#include "gradcoord/client/reporter.h"
#include "gradcoord/client/round_order.h"
#include "gradcoord/client/route.h"
#include "gradcoord/core/error.h"
#include "gradcoord/core/time.h"
#include "gradcoord/v1/stream.pb.h"

namespace gradcoord::client {

// A worker's side of the protocol: whether it is in an epoch, and what that means for each call and
// each reply. It does no I/O and reads no clock. Its Connection owns it, and holds a lock around
// every call, unless one says otherwise.
//
//   kOut, kMember     -> kJoining  Join
//   kJoining          -> kMember   a Joined of a later epoch
//   kJoining, kMember -> kOut      a timeout, an Interrupt, a refusal, or a Goodbye that is final
//   any               -> kClosed   Leave; through kLeaving if it may hold a rank
//
// Every call gets exactly one answer. A lost stream changes no phase: the next one carries the Join
// and the pending call again.
class Session {
 public:
  using Action = Link::Action;

  struct Output {
    std::vector<Action> actions;  // In order.
    std::vector<Error> failures;  // For JobOptions::on_failure.
    std::vector<StallWarning> warnings;
    std::vector<std::string> waits;  // For JobOptions::on_waiting.
    std::vector<bool> looks;         // For JobOptions::on_look.
  };

  // `identity` has the job, the rank or the pool's size, the incarnation and the process. The rest
  // are those of JobOptions. A `reporter` outlives it.
  Session(v1::Join identity, std::string address, Time timeout, std::optional<int> host_rank = {},
          bool patient = false, Reporter* reporter = nullptr);

  // Calls. Start one only after TakeAnswer has returned the last one's answer.

  // Waits for an epoch after the last one. See Job::Rejoin for `progress`.
  void Join(Time now, std::optional<uint64_t> progress = {});
  // The round has its group, and its epoch if it must be in a certain one. The rest is filled in.
  void Contribute(v1::Contribution contribution, ShardSumSource shard_sums, Time now);
  // Sets the key, or with no value waits for it, for `timeout` at most.
  void RequestKey(std::string key, std::optional<std::string> value, Time timeout, Time now);
  std::optional<Answer> TakeAnswer() { return call_.TakeAnswer(); }

  // Gives up the call in progress. Its outcome is unknown, so the rank drops out until it joins.
  void Interrupt();

  // At any time, with no lock, and even in a signal handler. See Job::RequestLeave.
  void RequestLeave() { leave_requested_ = true; }
  bool leave_requested() const { return leave_requested_; }

  // At any time, with no lock. See Job::MarkFinished.
  void MarkFinished() { marked_finished_ = true; }

  // At any time, with no lock. Gives a step that is contributed later the reporter's number and
  // times of now, and the reporter goes on to the next.
  void Stamp(v1::Step& step) const;

  // At any time. It fails a call in progress, and is done when closed(). See Leave.failure.
  void Leave(Time now, std::optional<v1::Failure> failure = {});

  void OnMessage(v1::CoordinatorMessage message, Time now);
  void OnStreamClosed(const std::string& reason, Time now);
  void OnRefused(const std::string& why);  // For its credentials, as another try would be.
  void OnTick(Time now);

  // What the events so far have asked for. The caller acts on it and clears it.
  Output& output() { return output_; }

  const v1::Joined& joined() const { return joined_; }     // Epoch 0 before the first.
  Route::Target target() const { return link_.target(); }  // Of the last kOpen.
  bool ending() const { return memory_.ending(); }
  int newcomers() const { return newcomers_; }
  bool drained() const { return drained_; }
  bool reconnecting() const { return phase_ == Phase::kMember && link_.lost_since().has_value(); }
  bool closed() const { return phase_ == Phase::kClosed; }

 private:
  enum class Phase { kOut, kJoining, kMember, kLeaving, kClosed };

  void Finish(Answer answer);
  void Fail(const Error& error);
  void OpenStream(Time now);
  void SendJoin(Time now);
  void SendLeave(Time now);
  void SendHeartbeatIfDue(Time now);
  void RepeatCall(Time now);
  void DropOut(const Error& error, bool caller_knows = false);
  void ReportWait(Time now);
  Error Timeout() const;
  std::string NamingHint() const;

  void OnJoined(const v1::Joined& joined, Time now);
  void OnPulse(const v1::Pulse& pulse, Time now);
  void OnRecall(Time now);
  void OnReply(v1::CoordinatorMessage reply);
  void OnAlarm(const v1::Alarm& alarm);
  void OnWarning(const v1::Warning& warning);
  void OnGoodbye(const v1::Goodbye& goodbye, Time now);

  v1::Join identity_;
  std::string address_;
  Time timeout_;
  std::optional<int> host_rank_;
  bool patient_;
  Reporter* reporter_;
  Output output_;

  Link link_{address_, identity_.incarnation(), output_.actions};
  PendingCall call_;
  RoundOrder order_;
  Memory memory_;

  Phase phase_ = Phase::kOut;
  // What calls get while the phase is not kMember.
  Error standing_error_{ErrorKind::kUnavailable, "this rank has not joined"};
  v1::Joined joined_;
  int newcomers_ = 0;
  bool drained_ = false;
  std::optional<v1::Failure> last_words_;
  Time next_poll_{};  // Of the reporter.
  std::atomic<bool> leave_requested_ = false;
  std::atomic<bool> marked_finished_ = false;
  std::optional<Time> first_joined_at_;  // When the identity's age was true.
  bool recalled_ = false;         // The stream's coordinator drops calls until it sends Joined.
  std::optional<Time> deadline_;  // Of a join, a leave or a wait for a key.
  Time key_deadline_{};

  // What a join waits for, and what on_waiting was last told.
  std::string waiting_for_;
  std::string told_waiting_for_;
  Time tell_waiting_at_{};
};

}  // namespace gradcoord::client
