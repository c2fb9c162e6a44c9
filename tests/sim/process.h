#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "gradcoord/client/session.h"
#include "network.h"

namespace gradcoord::sim {

// A worker's process: a real Session on the network, and the things that can be done to it.
class Process {
 public:
  // For a join, a key, or a lost coordinator.
  static constexpr Time kTimeout = std::chrono::seconds(90);

  Process(Model& model, int rank, int world_size, Network& network, Schedule& schedule);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  virtual ~Process() = default;

  int rank() const { return rank_; }
  bool running() const { return !killed_ && !session_.closed(); }
  bool frozen() const { return frozen_; }

  void Tick();

  // Each end notices a cut after its delay, or never.
  void Cut(std::optional<Time> worker, std::optional<Time> coordinator);
  void CutOff(Time duration);  // New streams fail too.
  void Freeze(Time duration);
  void Kill(bool closes_stream);

 protected:
  virtual void OnAnswer(const client::Answer& answer) = 0;
  virtual void OnFailure(const Error& error) = 0;

  // Runs `event` in the process: late if it is frozen, and never if it has ended.
  void After(Time delay, std::function<void()> event);

  // The process's own clock, which stands still while it is frozen, as RunningClock does.
  Time now() const { return schedule_.now() + clock_offset_; }
  client::Session& session() { return session_; }
  Model& model() { return model_; }
  Schedule& schedule() { return schedule_; }

  // Of the message being handled.
  bool in_result() const { return in_result_; }
  int heard_formation() const { return heard_formation_; }

 private:
  void Run(const std::function<void()>& event);
  void Pump();
  void Receive(server::StreamId stream, const server::Message& message, int formation);
  void Perform(const client::Session::Action& action);

  Model& model_;
  int rank_;
  Network& network_;
  Schedule& schedule_;
  client::Session session_;
  Time clock_offset_;
  std::optional<server::StreamId> stream_;
  Time cut_off_until_{};
  bool killed_ = false;
  bool frozen_ = false;
  std::vector<std::function<void()>> backlog_;
  bool in_result_ = false;
  int heard_formation_ = 0;
};

}  // namespace gradcoord::sim
