#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradcoord/server/coordinator.h"
#include "rosters.h"

namespace gradcoord::sim {

using Request = std::shared_ptr<const v1::WorkerMessage>;

// The worker's end of a stream.
class Endpoint {
 public:
  virtual ~Endpoint() = default;

  virtual const v1::Join& identity() const = 0;
  virtual std::string Name() const = 0;
  virtual int latency_ms() const = 0;  // The most that a message usually takes.

  // A null message is the stream's end. `term` is its sender's, or 0 for a standby.
  virtual void Receive(server::StreamId stream, const server::Message& message, uint64_t term) = 0;

  // What happens at the far end, for the models alone.
  virtual void OnArrival(const v1::WorkerMessage& /*message*/) {}
  virtual void OnAlarmSent() {}
  virtual void OnAnnounced(const Roster& roster, int rank, uint64_t term) = 0;
};

// The coordinator's end.
class Listener {
 public:
  virtual ~Listener() = default;
  virtual void OnOpen(server::StreamId stream) = 0;
  virtual void OnMessage(server::StreamId stream, const Request& message) = 0;
  virtual void OnClose(server::StreamId stream) = 0;
};

// Streams that delay, repeat and lose messages but keep their order.
class Network {
 public:
  explicit Network(Schedule& schedule) : schedule_(schedule) {}

  // For workers.
  server::StreamId Open(Endpoint& endpoint, Listener& listener);
  void Send(server::StreamId id, const Request& message);
  void Close(server::StreamId id);

  // For coordinators. A null message ends the stream.
  void Reply(server::StreamId id, const server::Message& message, uint64_t term);

  // Loses all that is in flight or sent later. Each end notices after its delay, or never.
  void Cut(server::StreamId id, std::optional<Time> worker, std::optional<Time> coordinator);

  Endpoint& endpoint(server::StreamId id) const { return *streams_[id].endpoint; }
  std::string Name(server::StreamId id) const;

 private:
  struct Stream {
    Endpoint* endpoint;
    Listener* listener;
    bool cut = false;
    Time last_up{};
    Time last_down{};
    std::vector<Request> contributions;  // To be repeated long after.
    std::vector<server::Message> replies;
  };

  Time Arrival(const Stream& stream, Time& last);
  void Up(server::StreamId id, const Request& message);
  void Down(server::StreamId id, const server::Message& message, uint64_t term);

  Schedule& schedule_;
  std::deque<Stream> streams_;  // By id.
};

}  // namespace gradcoord::sim
