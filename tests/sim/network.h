#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradcoord/server/coordinator.h"
#include "model.h"

namespace gradcoord::sim {

// The worker's end of a stream.
struct Endpoint {
  Model* model;
  int rank;
  // `formation` is the job's when the message was sent. A null message is the stream's end.
  std::function<void(server::StreamId, const server::Message&, int formation)> receive;
};

// The coordinator, and streams to it that delay, repeat and lose messages but keep their order.
class Network {
 public:
  using Request = std::shared_ptr<const v1::WorkerMessage>;

  Network(const server::Config& config, Schedule& schedule)
      : coordinator_(config), schedule_(schedule) {}

  server::StreamId Open(Endpoint endpoint);
  void Send(server::StreamId id, const Request& message);
  void Close(server::StreamId id);

  // Loses all that is in flight or sent later. Each end notices after its delay, or never.
  void Cut(server::StreamId id, std::optional<Time> worker, std::optional<Time> coordinator);

  void Tick();
  const server::Coordinator& coordinator() const { return coordinator_; }

 private:
  struct Stream {
    Endpoint endpoint;
    bool served = false;  // The coordinator has it open.
    bool cut = false;
    Time last_up{};
    Time last_down{};
    std::vector<Request> contributions;  // To be repeated long after.
    std::vector<server::Message> replies;
  };

  Time Arrival(const Stream& stream, Time& last);
  void Up(server::StreamId id, const Request& message);
  void Down(server::StreamId id, const server::Message& message);
  void CloseAtCoordinator(server::StreamId id);
  void Flush();
  std::string Name(server::StreamId id) const;

  server::Coordinator coordinator_;
  Schedule& schedule_;
  std::deque<Stream> streams_;  // By id.
};

}  // namespace gradcoord::sim
