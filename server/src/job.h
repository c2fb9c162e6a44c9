#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "budget.h"
#include "epoch.h"
#include "gradcoord/server/config.h"
#include "record_size.h"
#include "recovery.h"
#include "seat.h"
#include "streams.h"

namespace gradcoord::server {

// The coordinator's standing, as its jobs see it.
struct Office {
  Config config;
  std::optional<v1::Leadership> leadership;  // Absent if there is no store.
  std::optional<size_t> max_record_bytes;
  bool has_lease = true;
  std::string lease_trouble;  // Why it has none, if that is known.
};

// Which processes a job has, whether they are alive, when an epoch forms, and what is stored.
class Job {
 public:
  Job(const std::string& name, JobSize size, const Office& office, Streams& streams,
      Budget& budget);

  // Continues a record that has passed CheckRecord.
  void Restore(v1::JobRecord record, Time now);

  const std::string& name() const { return record_.job(); }
  const JobSize& size() const { return size_; }
  uint64_t run() const { return record_.run(); }
  bool finished() const { return finished_; }  // It is elastic, and its members did their work.
  const std::vector<uint64_t>& spares() const { return spares_; }  // Incarnations that it told so.
  bool ended() const { return over_ && seats_.empty() && stored_version_ == version_; }

  // Gives up an elastic job that has nobody left, without waiting for --abandon-timeout.
  void AbandonIfEmpty(Time now);

  // Binds the stream to a seat, or says why not. `join` is well formed.
  std::optional<Error> Join(StreamId stream, const v1::Join& join, Time now);
  SeatId SeatOf(const v1::Join& join) const;

  // These take the seat of a bound stream.
  void OnMessage(SeatId id, const v1::WorkerMessage& message, Time now);
  void OnStreamGone(SeatId id, Time now);

  void OnStored(const std::optional<std::string>& failure, Time now);
  void OnLeaseRegained(Time now);
  void Tick(Time now);

  // Fills in `status`, with members and groups while `room` bytes remain.
  void Report(Time now, size_t& room, v1::JobStatus& status) const;

 private:
  // An elastic job takes twice max_workers, and this many more.
  static constexpr size_t kSpares = 64;

  using State = Seat::State;
  using Fate = v1::JobRecord::Member::State;

  // job.cc: joining, and what members send.
  std::optional<Error> CheckClaim(const v1::Join& join) const;
  std::optional<Error> CheckRoom(const v1::Join& join) const;
  Error WrongSize(const v1::Join& join) const;
  Seat& Sit(StreamId stream, const v1::Join& join, Time now);
  void Attach(Seat& seat);
  void Rejoin(Seat& seat, Time now);
  void SendPulse(const Seat& seat);
  Error StaleEpoch(SeatId id, uint64_t epoch) const;

  // job_forming.cc: from one epoch to the next.
  void Advance(Time now);
  void EndIfDone();
  bool ReadyToForm(Time now) const;
  void Form();
  void Announce();
  int Newcomers() const;
  std::string WaitingFor() const;
  std::vector<int> MemberRanks() const;

  // job_departures.cc: those who leave, and those who are evicted.
  void OnLeave(SeatId id, bool unfinished, Time now);
  void OnReceipt(Seat& seat, uint64_t id);
  void AskReceipt(Seat& seat);
  void ReleaseLeavers(Time now);
  void WatchSeats(Time now);
  void SeekLeader(Time now);
  void Evict(const std::vector<SeatId>& ids, const std::string& what, const char* remedy, Time now);
  void Move(Seat& seat, State state);
  void StepOut(Seat& seat, Peer::State peer, State state);
  void Unrank(Seat& seat, Fate fate);
  void Vacate(SeatId id, const std::optional<Error>& error);
  std::string EpochIsOver() const;

  // job_store.cc: writing the record, and taking a job over from it.
  uint64_t Touch();
  void Write(Time now);
  void Recall(Seat& seat);
  void OnReplay(SeatId id, const v1::Replay& replay, Time now);
  void FinishRecovery(Time now);

  int& Count(State state) { return counts_[static_cast<int>(state)]; }
  int Count(State state) const { return counts_[static_cast<int>(state)]; }

  JobSize size_;
  const Office& office_;
  const Config& config_;
  Streams& streams_;
  Budget budget_;

  Seats seats_;
  RecordSize record_size_;  // Of all the seats.
  int counts_[3] = {};      // Of seats, by state,
  int ranked_ = 0;          // and of those that have a rank.
  uint64_t arrivals_ = 0;
  Time last_arrival_{};
  std::optional<Time> quorum_since_;  // While enough wait for an epoch to form.
  std::optional<Time> change_since_;  // While workers wait for the members to rejoin.
  Time last_attended_{};
  Time lenient_until_{};
  std::optional<Time> next_search_;  // While it has no lease.
  std::string waiting_for_;
  bool finished_ = false;
  std::vector<uint64_t> spares_;
  bool abandoned_ = false;
  bool over_ = false;  // It takes no Join, and its record is to be removed.

  v1::JobRecord record_;  // Of epoch_; only a name before the first.
  v1::Hosts hosts_;       // Of epoch_. They are not stored, since each Join brings its own.
  std::unique_ptr<Epoch> epoch_;
  std::unique_ptr<Recovery> recovery_;
  bool contacted_ = true;  // False from a takeover until the first Join.
  bool announced_ = true;
  uint64_t receipt_ = 0;
  std::pair<uint64_t, uint64_t> receipt_rounds_;  // The epoch and its rounds, when that was new.

  // Changes to the record, counted.
  uint64_t version_ = 0;
  uint64_t epoch_version_ = 0;
  uint64_t stored_version_ = 0;
  std::optional<uint64_t> writing_version_;
  std::optional<std::string> store_failure_;
  Time next_write_{};
};

// The refusal of a worker that resumes an epoch which it is not in.
Error NotAMember(const v1::Join& join);

Error JobFinished(const std::string& job);

}  // namespace gradcoord::server
