#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "context.h"
#include "membership/workers.h"
#include "rounds/epoch.h"
#include "takeover/recovery.h"

namespace gradcoord::server {

// Workers that are to be evicted for one reason.
struct Eviction {
  std::string_view what;      // Follows their names: "sent nothing for",
  std::optional<Time> limit;  // and this follows that.
  std::string_view remedy = "Its own log should say why";
  std::vector<WorkerId> ids;
};

// A job's latest Epoch, and the members' way into and out of it. Its Job owns it. Not thread-safe.
//
//   Form    -> not announced -> (its record is stored)                  -> takes calls
//   Restore -> recovering    -> (all have replayed, evictions are stored) -> takes calls
//
// No worker hears of an epoch that the store does not have, so no later leader reuses its number.
// The epoch has a rank's stream only from the Joined on that stream until the rank is no member.
class CurrentEpoch {
 public:
  CurrentEpoch(Workers& workers, const StoredRecord& record, JobHistory& history,
               CoordinatorContext& context)
      : workers_(workers), record_(record), history_(history), context_(context) {}

  const Epoch* get() const { return epoch_.get(); }  // Null before the first.
  uint64_t number() const { return record_.get().epoch(); }
  bool announced() const { return announced_; }
  const Recovery* recovery() const { return recovery_.get(); }  // Null unless it is recovering.

  // Whether `worker` is a member that may have been told of an epoch `number`, and that is this.
  bool Has(const Worker& worker, uint64_t number) const {
    return worker.state == Worker::State::kMember && announced_ && number == this->number();
  }

  void Form();
  void AnnounceIfStored();

  void Restore(Time now);  // From the record, which has been loaded.
  void FinishRecoveryIfDue(Time now);
  void CancelRecovery() { recovery_.reset(); }

  // Takes a member out if its last Join asks for the next epoch.
  void RejoinIfAsked(Worker& member, Time now);
  // Lets a member go on, on its new stream, or first asks it to replay.
  void Resume(Worker& member);
  // Takes a replay. A member repeats any call when it is told that the epoch goes on.
  void OnRecovering(WorkerId member, const v1::WorkerMessage& message, Time now);
  void OnStreamGone(const Worker& member) { epoch_->roster()[*member.rank].stream.reset(); }

  // A contribution, shard sums or a request for a key, from any worker.
  void OnCall(WorkerId id, const Worker& worker, const v1::WorkerMessage& message, Time now);

  // These take any worker, and concern only members.
  void OnHeartbeat(const Worker& worker, const v1::Heartbeat& heartbeat, Time now);
  void WantStack(const Worker& member, Time now) {
    epoch_->roster().reports.WantStack(*member.rank, now);
  }
  bool WantsStack(const Worker& worker) const;

  // It is then leaving, and still has its rank.
  void Leave(Worker& member, const v1::Leave& leave, Time now);
  void Evict(const Eviction& eviction, Time now);
  void Tick(Time now);

 private:
  void MakeEpoch();
  void SampleHosts();
  std::optional<Error> Blame(int rank, const v1::Failure& failure, Time now);
  void Attach(Worker& member);
  void TakeOut(Worker& member, Peer::State peer, Worker::State state);
  Error StaleEpoch(WorkerId id, uint64_t number) const;

  Workers& workers_;
  const StoredRecord& record_;
  JobHistory& history_;
  CoordinatorContext& context_;
  // The job's. It outlives what draws on it.
  Budget budget_{context_.config.max_job_bytes, "--max-job-bytes", &context_.budget};

  std::unique_ptr<Epoch> epoch_;
  std::unique_ptr<Recovery> recovery_;
  v1::Hosts hosts_;  // They are not stored, since each Join brings its own.
  std::map<uint32_t, int> ranks_at_place_;
  std::map<std::string, int> ranks_on_machine_;
  bool announced_ = true;
  uint64_t formed_version_ = 0;  // Of the record.
};

}  // namespace gradcoord::server
