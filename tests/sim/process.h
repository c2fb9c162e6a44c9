#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "gradcoord/client/session.h"
#include "server/answer.h"
#include "sim/coordinator/site.h"

namespace gradcoord::sim {

// A worker's process: a real Session and Reporter on the network, and the things that can be done
// to it.
class Process : public Endpoint {
 public:
  // For a join, a key, or a lost coordinator.
  static constexpr Time kTimeout = std::chrono::seconds(90);

  // `identity` has the job, and the rank or the pool's size. `number` names the process in traces.
  // If it is `watched`, OnLook must answer.
  Process(v1::Join identity, int number, int latency_ms, bool patient, Site& site,
          Schedule& schedule, bool watched = false);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  const v1::Join& identity() const final { return identity_; }
  std::string Name() const final;
  int latency_ms() const final { return latency_ms_; }
  void Receive(server::StreamId stream, const server::Message& message, uint64_t term) final;
  void OnAnnounced(const Roster& roster, int rank, uint64_t term) override;

  bool running() const { return !killed_ && !session_.closed(); }
  bool waiting() const { return waiting_; }  // In a call.

  void Tick();

  // Now and then, a fault from which the worker must recover unnoticed. It comes while the messages
  // of the call just made are in flight. A pause uses up one of `pauses_left`.
  void Disturb(int& pauses_left);
  void StopDisturbing() { calm_at_ = Time::max(); }

  void CutOff(Time duration);  // New streams fail too.
  void Freeze(Time duration);
  void Kill(bool closes_stream);

 protected:
  virtual void OnAnswer(const test::Answer& answer) = 0;
  virtual void OnFailure(const Error& error) = 0;
  // `confirmed` is false if it gave up waiting for the coordinator's Goodbye.
  virtual void OnClosed(bool confirmed) = 0;
  virtual void OnWarning(const StallWarning& /*warning*/) {}
  virtual void OnLook(bool /*overdue*/) {}

  // Runs `event` in the process: late if it is frozen, and never if it has ended.
  void After(Time delay, std::function<void()> event);

  // The process's own clock, which stands still while it is frozen, as RunningClock does.
  Time now() const { return schedule_.now() + clock_offset_; }
  client::Session& session() { return session_; }
  client::Session& StartCall();
  Reporter& reporter() { return reporter_; }
  Schedule& schedule() { return schedule_; }

  const Roster& roster() const { return *rosters_.at(session_.joined().epoch()); }
  // Of the message being handled.
  bool in_result() const { return handling_ && handling_->has_result(); }
  bool dismissed() const { return handling_ && handling_->has_goodbye(); }

  bool has_had_pulse() const { return has_had_pulse_; }
  uint64_t term() const { return term_; }  // Of the last coordinator that it heard from.

 private:
  // Each end notices a cut after its delay, or never.
  void Cut(std::optional<Time> worker, std::optional<Time> coordinator);
  void Run(const std::function<void()>& event);
  void Pump();
  void Perform(const client::Session::Action& action);

  v1::Join identity_;
  int latency_ms_;
  Site& site_;
  Schedule& schedule_;
  Time clock_offset_;
  Reporter reporter_;
  client::Session session_;
  std::optional<server::StreamId> stream_;
  bool has_had_pulse_ = false;
  bool answered_ = false;  // On that stream.
  Time cut_off_until_{};
  Time calm_at_{};  // When it will have got over its last small fault.
  bool killed_ = false;
  bool frozen_ = false;
  bool waiting_ = false;
  std::vector<std::function<void()>> backlog_;
  std::map<uint64_t, const Roster*> rosters_;  // By epoch.
  server::Message handling_;
  uint64_t term_ = 0;
};

}  // namespace gradcoord::sim
