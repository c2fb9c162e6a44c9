#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradcoord/client/memory.h"
#include "gradcoord/client/route.h"
#include "gradcoord/core/error.h"
#include "gradcoord/core/time.h"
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

// All of a worker's side of the protocol: joining, numbering rounds, heartbeats, and retrying over
// a new stream. It does no I/O and reads no clock. Not thread-safe.
class Session {
 public:
  struct Action {
    // After kClose, or OnStreamClosed, the old stream's events must not be passed in.
    enum class Kind { kOpen, kSend, kClose };
    Kind kind;
    std::shared_ptr<const v1::WorkerMessage> message;
  };

  struct Output {
    std::vector<Action> actions;  // In order.
    std::vector<Error> failures;  // For JobOptions::on_failure.
    std::vector<StallWarning> warnings;
    std::vector<std::string> waits;  // For JobOptions::on_waiting.
  };

  // `identity` has the job, the rank or the pool's size, the incarnation and the process. The rest
  // are those of JobOptions.
  Session(v1::Join identity, std::string address, Time timeout, std::optional<int> host_rank = {},
          bool patient = false);

  // Calls. Start one only after TakeAnswer has returned the last one's answer.

  // Waits for an epoch after the last one. See Job::Rejoin for `progress`.
  void Join(Time now, std::optional<uint64_t> progress = {});
  // The round has its group, and its epoch if it must be in a certain one. The rest is filled in.
  void Contribute(v1::Contribution contribution, ShardSumSource shard_sums, Time now);
  void SetKey(std::string key, std::string value, Time now);
  void GetKey(std::string key, Time timeout, Time now);
  std::optional<Answer> TakeAnswer();

  // Gives up the call in progress. Its outcome is unknown, so the rank drops out until it joins.
  void Interrupt();

  // At any time. See Job::RequestLeave.
  void RequestLeave() { leave_requested_ = true; }

  // At any time. It fails a call in progress, and is done when closed().
  void Leave(Time now);

  void OnMessage(v1::CoordinatorMessage message, Time now);
  void OnStreamClosed(const std::string& reason, Time now);
  void OnTick(Time now);

  // What the events so far have asked for. The caller acts on it and clears it.
  Output& output() { return output_; }

  const v1::Joined& joined() const { return joined_; }             // Epoch 0 before the first.
  const Route::Target& target() const { return route_.target(); }  // Of the last kOpen.
  bool ending() const { return memory_.ending(); }
  int newcomers() const { return newcomers_; }
  bool reconnecting() const { return phase_ == Phase::kMember && lost_since_.has_value(); }
  bool closed() const { return phase_ == Phase::kClosed; }

 private:
  enum class Phase { kOut, kJoining, kMember, kLeaving, kClosed };

  struct GroupState {
    uint64_t entered = 0;
    uint64_t alarmed = 0;  // The last round whose alarm was passed on.
    bool failed = false;
  };

  void StartKeyCall(std::shared_ptr<v1::WorkerMessage> message, Time now);
  void Start(std::shared_ptr<const v1::WorkerMessage> message, Time now);
  void Finish(Answer answer);
  void Send(std::shared_ptr<const v1::WorkerMessage> message, Time now);
  void SendJoin(Time now);
  void SendLeave(Time now);
  void OpenStream(Time now);
  void CloseStream();
  void LoseStream(const std::string& reason, Time since, Time now);
  void DropOut(const Error& error);
  void MarkBoundary(v1::Contribution& contribution);
  void ReportWait(Time now);
  Error Timeout() const;

  void OnJoined(const v1::Joined& joined, Time now);
  void OnPulse(const v1::Pulse& pulse, Time now);
  void OnRecall(Time now);
  void OnResult(v1::Result result);
  void OnInquiry(const v1::Inquiry& inquiry, Time now);
  void OnKeyReply(const v1::KeyReply& reply);
  void OnKeyValue(v1::KeyValue entry);
  void OnAlarm(const v1::Alarm& alarm);
  void OnWarning(const v1::Warning& warning);
  void OnGoodbye(const v1::Goodbye& goodbye, Time now);

  v1::Join identity_;
  std::string address_;
  Route route_;
  Time timeout_;
  std::optional<int> host_rank_;
  bool patient_;
  Output output_;

  Phase phase_ = Phase::kOut;
  Error standing_error_;  // What calls get while the phase is not kMember.
  v1::Joined joined_;
  std::map<std::string, GroupState> groups_;
  bool epoch_failed_ = false;
  Memory memory_;
  int boundary_level_ = 0;
  bool leave_requested_ = false;

  std::shared_ptr<const v1::WorkerMessage> pending_;  // Sent again on each new stream.
  ShardSumSource shard_sums_;
  std::optional<Time> deadline_;  // Of a join, a leave or a wait for a key.
  Time key_deadline_{};
  uint64_t key_requests_ = 0;
  std::optional<Answer> answer_;

  bool stream_open_ = false;
  bool answered_ = false;  // The stream has had a Pulse.
  bool recalled_ = false;  // Its coordinator drops calls until it sends Joined.
  Time last_heard_{};
  Time last_heartbeat_{};
  Time heartbeat_interval_ = std::chrono::seconds(1);
  Time silence_timeout_ = std::chrono::seconds(10);
  std::optional<Time> lost_since_;    // While a member has no working stream.
  std::optional<Time> closed_since_;  // While every stream is closed from outside.
  Time retry_at_{};
  int failed_attempts_ = 0;
  int silent_attempts_ = 0;
  bool following_ = false;    // The route has just been redirected.
  std::string last_trouble_;  // Why the last stream ended; empty once one is answered.
  bool turned_away_ = false;  // The coordinator itself ended it.
  std::string waiting_for_;
  std::string told_waiting_for_;
  Time tell_waiting_at_{};
  int newcomers_ = 0;
};

}  // namespace gradcoord::client
