#pragma once

#include <cstdint>
#include <optional>

#include "context.h"
#include "history/past.h"
#include "membership/worker.h"
#include "takeover/record_size.h"
#include "takeover/stored_record.h"

namespace gradcoord::server {

// The processes of a job, each with its state and its rank. Its Job owns it. Not thread-safe.
//
// A worker has a rank exactly while the record lists it as present, so that the next leader waits
// for the right processes. Every member has one. Only this class changes a state or a rank.
class Workers {
 public:
  using State = Worker::State;

  Workers(JobSize size, StoredRecord& record, const Past& past, CoordinatorContext& context)
      : size_(size), record_(record), past_(past), context_(context), record_size_(record.job()) {}

  const JobSize& size() const { return size_; }
  WorkerMap& all() { return all_; }
  const WorkerMap& all() const { return all_; }
  Worker& operator[](WorkerId id) { return all_.at(id); }
  WorkerId IdOf(const v1::Join& join) const;

  int Count(State state) const { return counts_[static_cast<int>(state)]; }
  int Usable(State state) const { return Count(state) - drained_[static_cast<int>(state)]; }
  int ranked() const { return ranked_; }
  int Newcomers() const;  // Those that an elastic job would admit at its next boundary.
  bool Draining() const;  // Whether it would let drained members go there.
  const RecordSize& record_size() const { return record_size_; }

  // Adds the worker, as waiting, if it is new, and gives it `stream` in place of its last.
  Worker& OnJoin(StreamId stream, const v1::Join& join, Time now);

  // Makes members of those that the record lists as present. They have no streams yet.
  void Restore(Time now);

  // Says whether enough have waited long enough for the next epoch. Call it after any change. There
  // is no quorum while any worker is still a member or a stray, so two epochs never overlap.
  bool UpdateQuorum(Time now);

  // Chooses and records the next epoch's members, from the waiting workers that are connected.
  void ChooseMembers(uint64_t committed_rounds);

  void SetState(Worker& worker, State state);
  void FollowDrains();   // After the record's have changed.
  void MarkLastEpoch();  // See Leave.finishes_job.
  void Unrank(Worker& worker, v1::JobRecord::Member::State fate);  // If it has a rank.
  // Says goodbye with `error`. One that still has a rank is recorded as lost.
  void Remove(WorkerId id, const std::optional<Error>& error);

 private:
  void Add(WorkerId id, Worker worker);
  void Tally(const Worker& worker, int more);
  bool IsDrained(const Worker& worker) const;

  JobSize size_;
  StoredRecord& record_;
  const Past& past_;
  CoordinatorContext& context_;
  WorkerMap all_;
  RecordSize record_size_;
  int counts_[4] = {};  // By state.
  int drained_[4] = {};
  int ranked_ = 0;
  uint64_t arrivals_ = 0;
  Time last_arrival_{};
  std::optional<Time> enough_since_;  // While there is no member, and enough are waiting.
};

}  // namespace gradcoord::server
