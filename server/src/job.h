#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "budget.h"
#include "epoch.h"
#include "gradcoord/server/config.h"
#include "streams.h"

namespace gradcoord::server {

// Which process holds each rank of a job, whether it is alive, and when an epoch forms.
class Job {
 public:
  Job(std::string name, int world_size, const Config& config, Streams& streams, Budget& budget);

  const std::string& name() const { return name_; }
  int world_size() const { return world_size_; }
  bool empty() const { return seats_.empty(); }

  // Binds the stream to its rank, or says why not. `join` is well formed.
  std::optional<Error> Join(StreamId stream, const v1::Join& join, Time now);

  // These take the rank of a bound stream.
  void OnMessage(int rank, const v1::WorkerMessage& message, Time now);
  void OnStreamGone(int rank, Time now);

  void Tick(Time now);

  // Fills in `status`, with members and groups while `room` bytes remain.
  void Report(Time now, size_t& room, v1::JobStatus& status) const;

 private:
  struct Seat {
    uint64_t incarnation = 0;
    uint64_t attempt = 0;
    Process process;
    std::string machine;
    uint64_t known_epoch = 0;
    bool in_epoch = false;  // Otherwise it waits for the next.
    std::optional<StreamId> stream;
    Time heard{};  // Its last message, or the closing of its stream.
    int ranks_on_machine = 1;
    int ranks_on_host = 1;
  };

  std::optional<Error> CheckClaim(const v1::Join& join) const;
  void FormIfComplete();
  void SendJoined(const Seat& seat);
  void SendPulse(const Seat& seat);
  const std::string& WaitingFor();
  void StepOut(int rank, Peer::State state);
  void Vacate(int rank, Peer::State state, const std::optional<Error>& error);
  void Evict(const std::vector<int>& ranks, const std::string& what, const char* remedy, Time now);
  Error StaleEpoch(int rank, uint64_t epoch) const;

  std::string name_;
  int world_size_;
  const Config& config_;
  Streams& streams_;
  Budget budget_;
  std::map<int, Seat> seats_;  // By rank.
  int joining_ = 0;            // Seats that are not in the epoch.
  std::string waiting_for_;
  std::unique_ptr<Epoch> epoch_;
};

// The refusal of a worker that resumes an epoch which it is not in.
Error NotAMember(const v1::Join& join);

}  // namespace gradcoord::server
