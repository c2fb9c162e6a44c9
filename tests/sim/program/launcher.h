#pragma once

#include <memory>
#include <vector>

#include "model.h"
#include "sim/process.h"

namespace gradcoord::sim {

// Starts and restarts one job's workers, and does to them what the plan says.
class Launcher {
 public:
  Launcher(Plan plan, Site& site, Schedule& schedule);
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  ~Launcher();

  void Tick();
  bool done() const;
  Model& model() { return model_; }

 private:
  class Worker;

  void Launch(int rank, Time delay);
  void LaunchIntruder();
  void Harm(Worker& worker, Trouble how);

  Model model_;
  Site& site_;
  Schedule& schedule_;
  std::vector<std::unique_ptr<Worker>> workers_;  // Ended ones too.
  Worker* intruder_ = nullptr;
  int launches_due_ = 0;
  // Few enough that together they are no stall.
  int pauses_left_ = 1;
  int slow_calls_left_ = 1;
};

}  // namespace gradcoord::sim
