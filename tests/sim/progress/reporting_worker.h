#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "script.h"
#include "sim/process.h"

namespace gradcoord::sim {

class ReportingJob;

// A training thread that follows a Script, and tells its Reporter where it is.
class ReportingWorker final : public Process {
 public:
  static constexpr char kLastWords[] = "ran out of memory";
  static constexpr char kHungFrame[] = "loader.py:7 in read";

  ReportingWorker(const v1::Join& identity, int number, ReportingJob& job, Site& site,
                  Schedule& schedule);

  int formation() const { return formation_; }
  int rank() const { return rank_; }
  bool hangs() const { return hangs_; }
  const std::optional<OpenCollective>& collective() const { return collective_; }

  // The engine's answers. They are ignored unless it still waits in that collective.
  void Release(int formation, const OpenCollective& collective);
  void BreakEngine();

 private:
  void OnAnswer(const test::Answer& answer) override;
  void OnFailure(const Error& error) override;
  void OnWarning(const StallWarning& warning) override;
  void OnLook(bool overdue) override;
  void OnClosed(bool confirmed) override;

  // Does `next` after `delay`, unless Then is called again sooner.
  void Then(Time delay, std::function<void()> next);
  void Continue(Time delay = {});
  void RunStage();
  void Work(Phase phase);
  void Suffer(Incident incident, Phase phase);
  void KeepBusy(Time until);
  void Enter(int group);
  void LeaveCollective();
  void Call(Script::Index index);

  void Join();
  void Recover();
  void Leave(std::optional<v1::Failure> failure = {});

  ReportingJob& job_;
  const Script& script_;
  int formation_ = 0;
  int rank_ = 0;
  std::optional<int> steps_;  // That it has completed, once it has the state.
  int stage_ = 0;             // The next.
  int ticket_ = 0;
  v1::Declared layout_;
  std::optional<ErrorKind> failure_;  // Of this epoch.
  bool joining_ = true;
  bool leaving_ = false;

  // What a look finds.
  uint64_t place_ = 0;
  std::optional<Phase> seen_phase_;
  std::optional<OpenCollective> collective_;
  std::map<std::string, uint64_t> entered_;
  bool hangs_ = false;
  bool is_locked_ = false;  // Only its stack can be had.
};

}  // namespace gradcoord::sim
