#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ledger.h"
#include "trainee.h"

namespace gradcoord::sim {

// The scheduler of a job whose members change: it adds, drains, harms and replaces its workers.
class Pool final : private Trainee::Supervisor {
 public:
  Pool(std::string name, Site& site, Schedule& schedule);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  void Tick();
  bool done() const;

 private:
  void OnCall(Trainee& trainee) override;
  void OnOrphanedResult(Trainee& trainee) override;
  Time PauseAfter(const Trainee& trainee, uint64_t step) override;
  void OnFinished(const Trainee& trainee) override;
  void OnGone(const Trainee& trainee) override;

  void Launch(int rank, Time delay);
  void Change(Trainee& trainee);
  void Kill(Trainee& trainee);
  void DismissStragglers();

  Site& site_;
  Schedule& schedule_;
  Ledger ledger_;
  const Course& course_;
  std::vector<std::unique_ptr<Trainee>> trainees_;  // Ended ones too.
  int launches_due_ = 0;
  int changes_left_;
  int pauses_left_ = 1;
  uint64_t quiet_step_;  // After which all are busy for an hour, or 0.
  bool slow_last_rank_;

  std::optional<Time> finished_at_;  // When the first worker had done every step.
  bool finished_well_ = false;
  Time busy_at_{};  // When a member was last at work.
};

}  // namespace gradcoord::sim
