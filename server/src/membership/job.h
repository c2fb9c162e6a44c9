#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "context.h"
#include "history/job_history.h"
#include "history/past.h"
#include "membership/current_epoch.h"
#include "membership/leavers.h"
#include "membership/liveness.h"
#include "membership/workers.h"
#include "takeover/stored_record.h"

namespace gradcoord::server {

// One job, from its first Join to its end. It passes each event to the part that knows about it,
// and then takes the steps that have become due. The Coordinator owns it. Not thread-safe.
//
// Once it is over it takes no new worker and forms no epoch. It has ended, and may be destroyed,
// when its last leaver is gone and the store knows that it has ended, or has forgotten it.
class Job {
 public:
  Job(const std::string& name, JobSize size, CoordinatorContext& context)
      : context_(context),
        record_(name, context, &history_.get()),
        workers_(size, record_, past_, context) {}
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // Continues a record that has passed CheckRecord.
  void Restore(const v1::JobRecord& record, Time now);
  void FollowFinishedRun(Time finished_at) { past_.FollowFinishedRun(finished_at); }

  const std::string& name() const { return record_.job(); }
  const JobSize& size() const { return workers_.size(); }
  uint64_t run() const { return record_.get().run(); }
  // It is elastic, and its members did their work.
  bool finished() const { return record_.get().has_finished(); }
  // When the first member of its last epoch left with its work done, if that was seen.
  std::optional<Time> done_since() const { return done_since_; }
  bool over() const { return over_; }
  bool ended() const { return over_ && workers_.all().empty() && record_.stored(); }

  const CoordinatorContext& context() const { return context_; }
  const StoredRecord& record() const { return record_; }
  const JobHistory& history() const { return history_; }
  const Past& past() const { return past_; }
  const Workers& workers() const { return workers_; }
  const CurrentEpoch& epoch() const { return epoch_; }

  // Gives up an elastic job that has nobody left, without waiting for --abandon-timeout.
  void AbandonIfEmpty(Time now);

  // Binds the stream to a worker, or says why not. `join` is well formed.
  std::optional<Error> Join(StreamId stream, const v1::Join& join, Time now);

  // These take the worker of a bound stream.
  void OnMessage(WorkerId id, const v1::WorkerMessage& message, Time now);
  void OnStreamGone(WorkerId id, Time now);

  void WantStacks(Time now);
  v1::DrainReply Drain(const v1::DrainRequest& request, Time now);

  void OnStored(const std::optional<Error>& failure, Time now);
  void OnLeaseRegained(Time now) { liveness_.OnLeaseRegained(now); }
  void Tick(Time now);

 private:
  void Advance(Time now);
  void EndIfDone(Time now);
  std::optional<Past::End> FindEnd() const;
  void Finish(const Past::End& end);
  void OnJoinWithNoRecord(Worker& worker, Time now);
  void Abandon();
  void SendWorkersSearching(Time now);
  void SendPulse(const Worker& worker, Time now);

  CoordinatorContext& context_;

  // Each refers only to those before it.
  JobHistory history_;
  StoredRecord record_;
  Past past_{context_};
  Workers workers_;
  CurrentEpoch epoch_{workers_, record_, history_, context_};
  Liveness liveness_{workers_, epoch_, context_.config};
  Leavers leavers_{workers_, epoch_, record_, liveness_, context_};

  std::string waiting_for_;  // As last worked out in this tick.
  std::optional<Time> done_since_;
  std::pair<uint64_t, v1::DrainReply> last_drain_;  // With its request's id.
  bool abandoned_ = false;
  bool over_ = false;
};

}  // namespace gradcoord::server
