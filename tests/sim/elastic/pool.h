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
  Time PauseAfter(uint64_t step) override;
  Time PauseAtEnd() override;
  void OnFinished(const Trainee& trainee) override;
  void OnGone(const Trainee& trainee) override;

  void Launch(int rank, Time delay);
  void Add(int rank, int host);
  int Usable() const;  // Workers that are running or due, and not drained.
  void Change(Trainee& trainee);
  void Drain(const Trainee& trainee);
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

  bool finished_ = false;                  // A worker has done every step.
  std::vector<const Trainee*> spares_;     // Those that waited then.
  std::vector<const Trainee*> finishers_;  // Those that have closed since, as they should.
  Time busy_at_{};                         // When a member was last at work.
};

}  // namespace gradcoord::sim
