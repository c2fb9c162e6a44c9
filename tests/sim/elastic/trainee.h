#pragma once

#include <optional>

#include "ledger.h"
#include "sim/process.h"

namespace gradcoord::sim {

// The training loop that an elastic Job asks for: it takes its state from the holders or from a
// checkpoint, steps until the epoch ends or fails, and rejoins with what it has.
class Trainee final : public Process {
 public:
  class Supervisor {
   public:
    virtual ~Supervisor() = default;
    virtual void OnCall(Trainee& trainee) = 0;
    virtual void OnOrphanedResult(Trainee& trainee) = 0;  // Its coordinator has died since.
    virtual Time PauseAfter(uint64_t step) = 0;
    virtual Time PauseAtEnd() = 0;                        // For rank 0.
    virtual void OnFinished(const Trainee& trainee) = 0;  // At the last step, and when closed.
    virtual void OnGone(const Trainee& trainee) = 0;
  };

  Trainee(const v1::Join& identity, int number, Supervisor& supervisor, Ledger& ledger, Site& site,
          Schedule& schedule);

  void OnArrival(const v1::WorkerMessage& message) override;
  void OnAnnounced(const Roster& roster, int rank, uint64_t term) override;

  const Account& account() const { return account_; }
  bool joining() const { return joining_; }
  bool closed_well() const { return closed_well_; }  // Having finished, and not been asked to go.
  bool admitted() const { return has_had_pulse(); }  // A leader has taken its Join.

  void AskToLeave();
  void Interrupt();
  // Notes that it may be lost, for a time or for good.
  void Harm(std::optional<Time> duration);

 private:
  void OnAnswer(const test::Answer& answer) override;
  void OnFailure(const Error& error) override;
  void OnClosed(bool confirmed) override;

  void Join();
  void OnJoined(const test::Answer& answer);
  // Does `next` when the work is done, unless Work is called again before then.
  void Work(Time duration, void (Trainee::*next)());
  void Call();
  void Recover();
  void Finish();
  void Leave();

  Supervisor& supervisor_;
  Ledger& ledger_;
  const Site& site_;
  Account account_;
  v1::Declared layout_;
  int index_ = 0;  // Of the call in progress, or the next.
  int ticket_ = 0;
  uint64_t attempt_ = 0;  // Of its last Join that arrived.
  bool joining_ = true;
  bool failed_ = false;  // It has had this epoch's callback.
  bool pausing_ = false;
  bool asked_to_leave_ = false;
  bool finished_ = false;
  bool leaving_ = false;
  bool closed_well_ = false;
};

}  // namespace gradcoord::sim
