#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gradcoord/core/descriptor.h"
#include "gradcoord/core/time.h"

namespace gradcoord {

namespace v1 {
class Heartbeat;
class Step;
}  // namespace v1

namespace client {
class Session;
}  // namespace client

// What a training thread is doing. The numbers are those of the wire.
enum class Phase {
  kOther = 1,  // Between steps.
  kData = 2,
  kForward = 3,
  kBackward = 4,
  kEngine = 5,  // Waiting for other ranks.
  kOptimizer = 6,
  // A rank may stay long in these three, and is not taken to hang.
  kEvaluation = 7,
  kCompilation = 8,
  kCheckpoint = 9,
};

// A collective of the tensor engine that this rank has entered, and that has not ended.
struct OpenCollective {
  std::string group;       // The engine's name for it, the same on all its members.
  std::vector<int> ranks;  // The job's ranks in that group. Empty for all.
  uint64_t number = 0;     // Its place in the group, from 1 and the same on every member; or 0.
  std::string call;        // Members that are in one collective give the same words.

  bool operator==(const OpenCollective&) const = default;
};

// One look at the training thread from outside it.
struct Sighting {
  uint64_t marks = 0;          // Reporter::marks(), from just before the look.
  std::string stack;           // Innermost frame first, one a line.
  uint64_t place = 0;          // Equal for looks that find it in the same call.
  std::optional<Phase> phase;  // What its stack suggests.
  bool at_barrier = false;     // Or in a broadcast.
  bool sees_waits = false;     // It would have found a collective that the thread waits in.
  std::optional<OpenCollective> collective;
  std::map<std::string, uint64_t> entered;  // At least its collectives so far, by group.
};

// Keeps where a rank's training thread is and how long it has worked, for its heartbeats and steps.
// The Connection shares it with the caller. Any thread may call it, and no call waits.
//
// A mark is the thread's own word that it has moved: a phase, a step, the engine or a round. While
// it makes none, looks at it can show that it still works, or what it waits in.
class Reporter {
 public:
  using PhaseTimes = std::array<Time, static_cast<size_t>(Phase::kCheckpoint) + 1>;

  // With `is_watched`, something answers requests to look. A simulator gives its own `clock`.
  explicit Reporter(bool is_watched = false, const std::function<Time()>& clock = nullptr);

  Phase SetPhase(Phase phase);  // Returns the last.
  void SetStep(int64_t number);
  void Mark();

  // Around a wait for other ranks. They nest, and the phase comes back after the outermost.
  void EnterEngine(std::string_view call = "");
  void LeaveEngine();
  bool in_engine() const;

  // Ranks are compared only with those of the same role. See Work.role.
  void SetRole(uint32_t role);
  // The next step's times, from a device whose host runs ahead of it. After the first call the
  // host's own are not used, and a step that is given none reports none.
  void SetWork(const std::optional<PhaseTimes>& times);

  uint64_t marks() const;
  void Saw(Sighting sighting);
  void SawStack(std::string_view stack);  // When nothing else can be seen.

 private:
  friend class client::Session;

  void BeginEpoch(bool on_one_machine);
  void BeginCall(v1::Step* step);  // Adds the step's number, and fills in or removes its `work`.
  void EndCall(bool succeeded);
  void WantStack();
  // Appends requests to look, and returns whether a heartbeat should go at once.
  bool Poll(Time heartbeat_interval, std::vector<bool>& looks);
  void Report(uint64_t epoch, v1::Heartbeat& heartbeat);

  void Settle();
  Time TimeWithoutACore();
  void KeepStack(std::string_view stack);
  Phase SeenPhase() const;

  const bool is_watched_;
  const std::function<Time()> clock_;
  std::atomic<bool> is_used_;  // Until then, calls cost nothing and heartbeats are empty.

  mutable std::mutex mutex_;  // Guards the rest.
  Phase phase_ = Phase::kOther;
  std::optional<int64_t> step_;
  bool is_numbered_ = false;  // By the caller.
  int engine_depth_ = 0;
  std::string engine_call_;
  uint64_t engine_calls_ = 0;
  bool in_call_ = false;
  bool in_step_ = false;  // The call ends a step.
  uint64_t marks_ = 0;
  Time marked_at_;

  bool is_timed_ = false;  // A phase has been set, so its waits are known too.
  PhaseTimes work_{};
  uint32_t role_ = 0;
  bool has_device_clock_ = false;
  std::optional<PhaseTimes> device_work_;
  bool discounts_contention_ = false;
  std::optional<Descriptor> schedule_;
  Time without_a_core_{};

  std::optional<Sighting> sighting_;  // Since the last mark.
  uint64_t seen_moves_ = 0;
  uint64_t seen_collectives_ = 0;
  uint64_t usual_place_ = 0;
  bool was_elsewhere_ = false;
  Time asked_at_{};
  bool awaits_look_ = false;
  bool wants_stack_ = false;
  bool has_asked_for_stack_ = false;
  std::optional<std::string> stack_;  // For the next heartbeat.
  bool has_news_ = false;
};

// Tells a Reporter that its thread waits in the engine, for as long as this lives.
class EngineCall {
 public:
  EngineCall(Reporter& reporter, std::string_view call) : reporter_(reporter) {
    reporter_.EnterEngine(call);
  }
  EngineCall(const EngineCall&) = delete;
  EngineCall& operator=(const EngineCall&) = delete;
  ~EngineCall() { reporter_.LeaveEngine(); }

 private:
  Reporter& reporter_;
};

}  // namespace gradcoord
