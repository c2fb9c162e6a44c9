#include "elastic/epoch.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "checkpoint/checkpointer.h"
#include "elastic/signals.h"
#include "failure.h"
#include "gradcoord/worker/checkpoint_saver.h"
#include "report/messages.h"
#include "trainer.h"

namespace gradcoord::trainer {
namespace {

// A skip leaves the parameters as they were, so a few in a row show that they are at fault.
constexpr int kMaxSkipsInARow = 3;

class Epoch {
 public:
  Epoch(Job& job, Worker& worker)
      : job_(job),
        worker_(worker),
        flags_(worker.flags),
        settings_(flags_.settings),
        sharding_(worker.model.parameters(), {job.rank(), job.world_size(),
                                              FitReplicas(settings_.replicas, job.world_size())}),
        trainer_(job, worker, sharding_) {}

  absl::StatusOr<Ending> Run(const std::stop_token& failure) {
    if (absl::Status status = FindState(); !status.ok()) {
      // A job that has no state to protect is refused as a whole.
      const bool refused = job_.holders().empty() && IsKind(status, ErrorKind::kArgument);
      return refused ? Final(status) : status;
    }
    if (step() == 0) {
      if (absl::Status status = job_.CheckFreshStart(); !status.ok()) return status;
    }
    if (step() >= settings_.steps && !IsUnsaved()) return Finish();
    if (absl::Status status = trainer_.Connect(failure, step() + 1); !status.ok()) return status;
    if (absl::Status status = Restore(); !status.ok()) return status;
    // Until here a signal ends a process of a fixed-size job, which has nothing to lose.
    if (checkpointer_) CatchStopSignals();
    const Origin origin = {step(), recovery_.has_value(), reached_};
    if (job_.rank() == 0) SayEpochBegins(worker_, job_, sharding_.placement().replicas, origin);
    worker_.progress.Start();

    absl::StatusOr<Ending> ending = Train();
    // A step empties the held state, and only a handover fills it again.
    if (step() > origin.step && worker_.held.offer.shard_world == 0) HoldSlice();
    return ending;
  }

 private:
  int64_t step() const { return summary_.record.step; }
  bool Logs() const { return job_.rank() == 0 && worker_.log; }
  bool IsUnsaved() const { return checkpointer_ && step() > checkpointer_->step(); }

  // Chooses between the members' state, the checkpoint and a new start.
  absl::Status FindState() {
    const auto all = job_.AllGather(EncodeSettings(settings_, worker_.recipe), "settings");
    if (!all.ok()) return all.status();
    if (const auto problem = FindDisagreement(*all)) return FailOnDifference(job_, *all, *problem);

    const auto offers = job_.AllGather(EncodeOffer(worker_.held.offer), "offers");
    if (!offers.ok()) return offers.status();
    recovery_ = PlanRecovery(*offers, job_.holders());
    if (recovery_) {
      summary_ = recovery_->summary;
      reached_ = step();
      // That step's rank 0 may have died before it wrote the line.
      if (!summary_.logged && Logs() && !worker_.log->Has(summary_.record)) {
        if (absl::Status status = Log(); !status.ok()) return FailJob(job_, status);
      }
      // A run that has taken its last step needs its state only to save it.
      const bool needed = step() < settings_.steps || flags_.checkpoint;
      if (recovery_->givers.empty() && needed) ForgetRecovery();
    }
    if (!flags_.checkpoint) return absl::OkStatus();

    job_.SetPhase(Phase::kCheckpoint);
    absl::StatusOr<TrainingState> newer = checkpointer_.emplace(job_, worker_).Resume(step());
    job_.SetPhase(Phase::kOther);
    if (!newer.ok() || newer->step == 0) return newer.status();
    ForgetRecovery();
    loaded_ = *std::move(newer);
    summary_.record.step = loaded_.step;
    return absl::OkStatus();
  }

  void ForgetRecovery() {
    recovery_.reset();
    summary_ = {};
  }

  absl::Status Restore() {
    if (!recovery_) {
      worker_.held = {};
      if (loaded_.step == 0) {
        const std::vector<float> zeros(worker_.model.size());
        loaded_.arrays = {worker_.model.InitialValues(settings_.seed), zeros, zeros};
      }
      trainer_.Start(std::exchange(loaded_, {}));
      return absl::OkStatus();
    }
    summary_.logged = true;  // Rank 0 has made a round since it saw to that.
    const bool gives = std::ranges::count(recovery_->givers, job_.rank()) > 0;
    if (absl::Status status = HoldWhole(gives); !status.ok()) return status;
    // The whole is kept until a step commits, so a death before then loses nothing.
    trainer_.Start(worker_.held.state);
    return absl::OkStatus();
  }

  absl::Status HoldWhole(bool gives) {
    absl::StatusOr<TrainingState> whole =
        trainer_.Assemble(summary_, gives ? &worker_.held : nullptr);
    if (!whole.ok()) return whole.status();
    worker_.held = {{0, 1, summary_}, *std::move(whole), true};
    return absl::OkStatus();
  }

  void HoldSlice() {
    const Placement& at = sharding_.placement();
    worker_.held = {{at.shard_rank(), at.shard_world(), summary_}, trainer_.state(), true};
  }

  absl::StatusOr<Ending> Train() {
    const auto last = [&] { return step() == settings_.steps || trainer_.stopping(); };
    // A rank may learn that the epoch is ending from a round before its first step, which then
    // fails for all alike.
    for (bool ending = false; !last() && !ending && summary_.skips < kMaxSkipsInARow;) {
      if (absl::Status status = Step(); !status.ok()) return status;
      ending = job_.ending();
    }
    // A state is known to be usable only once it has given a finite gradient.
    bool usable = summary_.skips == 0;
    if (usable && IsUnsaved()) {
      const absl::StatusOr<bool> finite = trainer_.Probe();
      if (!finite.ok()) return finite.status();
      usable = *finite;
      if (usable) {
        const bool insists = last() || CaughtSignal() != 0;
        if (absl::Status saved = Save(insists); !saved.ok()) return saved;
      }
    }
    if (!last() && summary_.skips < kMaxSkipsInARow) return HandOver();
    return Finish(usable);
  }

  absl::Status Step() {
    const bool signalled = CaughtSignal() != 0;
    // After the last step the job is done, and a request to leave would tell spares otherwise.
    if (flags_.elastic && signalled && step() + 1 < settings_.steps) job_.RequestLeave();
    const absl::StatusOr<WindowResult> window = trainer_.Measure(signalled && !flags_.elastic);
    if (!window.ok()) return window.status();
    summary_.logged = true;  // Rank 0 logs a step before it enters the next.

    // So each state is saved after the next step is measured.
    if (checkpointer_ && window->finite && summary_.skips == 0 &&
        IsCheckpointDue(step(), checkpointer_->step(), *settings_.checkpoint_every)) {
      if (absl::Status saved = Save(/*insists=*/false); !saved.ok()) return saved;
    }
    if (absl::Status status = trainer_.Advance(*window); !status.ok()) return status;
    summary_ = {
        .record = {trainer_.state().step, job_.world_size(), job_.epoch(), StepResult{*window}},
        .logged = false,
        .updates = trainer_.state().updates,
        .skips = window->finite ? 0 : summary_.skips + 1};
    worker_.held = {};
    worker_.progress.Count(summary_.record);
    if (job_.rank() == 0) worker_.progress.Show(summary_.record);

    // Before its checkpoint, so that a crash can repeat a step in the log but never skip one.
    if (absl::Status status = Log(); !status.ok()) return FailJob(job_, status);
    summary_.logged = job_.rank() == 0;
    return absl::OkStatus();
  }

  absl::Status Log() {
    if (!Logs()) return absl::OkStatus();
    // A rank 0 that was frozen wakes with its step's result in hand. If another process has written
    // since, it first asks whether its epoch still stands; setting a key does that without a round.
    if (worker_.log->HasOtherWriter()) {
      if (absl::Status status = job_.SetKey("log", "rank 0"); !status.ok()) return status;
    }
    const bool was_behind = worker_.log->is_behind();
    absl::Status status = worker_.log->Append(summary_.record);
    if (status.ok() || !flags_.elastic || !worker_.log->is_behind()) return status;
    if (!was_behind) {
      worker_.progress.Say(absl::StrCat(status.message(), ". Its lines wait in memory"), stderr);
    }
    return absl::OkStatus();
  }

  absl::Status Save(bool insists) {
    job_.SetPhase(Phase::kCheckpoint);
    absl::Status saved = checkpointer_->Save(trainer_.state(), sharding_.placement(), insists);
    job_.SetPhase(Phase::kOther);
    return saved;
  }

  // Every rank takes the whole state, so that any one of them is enough for the next epoch.
  absl::StatusOr<Ending> HandOver() {
    HoldSlice();
    if (absl::Status status = HoldWhole(sharding_.placement().replica() == 0); !status.ok()) {
      return status;
    }
    // The round also keeps each rank's connections open until the others have their copies.
    const bool leaves = CaughtSignal() != 0;
    const auto counts =
        job_.AllReduce(std::array{leaves ? 0.0 : 1.0, worker_.stayed_after_signal ? 1.0 : 0.0},
                       Reduction::kSum, "stay");
    if (!counts.ok()) return counts.status();
    worker_.held.offer.summary.logged = true;
    if (!leaves) return Ending::kChanged;
    if (const bool all_leave = (*counts)[0] == 0; all_leave) {
      if (checkpointer_ || flags_.max_workers == 1 || (*counts)[1] > 0) return Stop();
      // The state would be lost, so one rank stays for an epoch in which spares can take it.
      if (job_.rank() == 0) {
        worker_.stayed_after_signal = true;
        return Ending::kChanged;
      }
    }
    worker_.progress.Say(
        absl::StrCat("left on a signal after step ", step(), "; its state is handed over"));
    return Ending::kLeft;
  }

  absl::StatusOr<Ending> Finish(bool usable = true) {
    // A failure to report or save the last step needs a round in which to reach the others.
    if (absl::Status status = job_.Barrier("finished"); !status.ok()) return status;
    if (!usable || summary_.skips > 0) {
      return absl::OutOfRangeError(
          absl::StrCat("the run diverged at step ", step() - summary_.skips + 1,
                       ", whose gradient is not finite. Start again with a lower --learning-rate"));
    }
    if (step() < settings_.steps) return Stop();
    if (job_.rank() != 0) return Ending::kFinished;
    if (!worker_.progress.started() && !recovery_) SayNothingToTrain(worker_, step());
    worker_.progress.Summarize();
    return Ending::kFinished;
  }

  Ending Stop() {
    if (job_.rank() == 0) SayStopped(worker_, step(), checkpointer_ && !IsUnsaved());
    return Ending::kStopped;
  }

  Job& job_;
  Worker& worker_;
  const Flags& flags_;
  const Settings& settings_;
  const Sharding sharding_;

  int64_t reached_ = 0;               // The last step that a member knew of.
  std::optional<Recovery> recovery_;  // If the state is to come from the members,
  TrainingState loaded_;              // or from the checkpoint.
  StateSummary summary_;

  std::optional<Checkpointer> checkpointer_;
  Trainer trainer_;
};

}  // namespace

absl::StatusOr<Ending> RunEpoch(Job& job, Worker& worker, const std::stop_token& failure) {
  return Epoch(job, worker).Run(failure);
}

}  // namespace gradcoord::trainer
