#include "elastic/epoch.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "checkpoint/checkpoint_directory.h"
#include "elastic/signals.h"
#include "failure.h"
#include "gradcoord/client/options.h"
#include "report/messages.h"

namespace gradcoord::trainer {
namespace {

using Clock = std::chrono::steady_clock;

// A worker that gets a signal between epochs may hold the only copy of a shard. It waits this long
// for an epoch in which to hand it over.
constexpr std::chrono::seconds kHandOverPatience{2};

// How often an elastic worker that waits for an epoch looks whether the run is over.
constexpr std::chrono::milliseconds kLookInterval{500};

// Epochs in a row that may fail before a step, with no member lost. A worker that has trained gets
// twice as many, and so outlasts a newcomer that nobody can reach.
constexpr int kFruitlessEpochs = 3;

bool LauncherRestartsRanks() {
  const std::string text = Variable("GRADCOORD_NO_RESTART");
  return text.empty() || text == "0";
}

// Whether a worker that a signal has stopped is started again, unless it exits with 0.
bool LauncherReplacesStoppedRanks() {
  const std::string text = Variable("GRADCOORD_REPLACES_RANKS");
  return !text.empty() && text != "0" && LauncherRestartsRanks();
}

class Membership {
 public:
  explicit Membership(Worker& worker) : worker_(worker), elastic_(worker.flags.elastic) {}

  absl::StatusOr<Ending> Run(JobOptions options) {
    if (elastic_ && IsOver()) return NothingToTrain();
    SetCallbacks(options);
    StartWaiting();
    absl::StatusOr<Job> job = Connect(std::move(options));
    waiting_since_.reset();
    if (!job.ok()) return EndWait(job.status());

    absl::StatusOr<Ending> ending = RunEpochs(*job);
    if (IsKind(ending.status(), ErrorKind::kFinished)) ending = EndWait(ending.status());
    // Without this, closing tells spares that the job is done.
    if (elastic_ && !(ending.ok() && *ending == Ending::kFinished)) job->RequestLeave();
    if (const absl::Status& failure = ending.status(); !failure.ok()) {
      const std::optional<Error> error = ErrorOf(failure);
      job->CloseAfter("failed: " + Describe(failure),
                      error ? std::optional(error->kind) : std::nullopt, SourceOf(failure));
    }
    return ending;
  }

 private:
  void SetCallbacks(JobOptions& options) {
    options.on_failure = [this](const Error&) {
      const std::lock_guard lock(mutex_);
      failure_.request_stop();
    };
    options.on_warning = [this](const StallWarning& warning) {
      if (rank_ != warning.first_waiting_rank) return;
      worker_.progress.Say("gradcoord-worker: warning: " + warning.message, stderr);
    };
    options.on_waiting = [this](const std::string& wait) { worker_.progress.Say(wait); };
    // In an epoch, a signal waits for the end of a step.
    options.interrupted = [this] {
      if (!waiting_since_) return false;
      const Clock::time_point now = Clock::now();
      if (CaughtSignal() != 0) {
        const bool gives = elastic_ && worker_.held.newest;
        return !gives || now - *waiting_since_ >= kHandOverPatience;
      }
      if (!elastic_ || now - looked_at_ < kLookInterval) return false;
      looked_at_ = now;
      return IsOver();
    };
  }

  void StartWaiting() { waiting_since_ = looked_at_ = Clock::now(); }

  // Whether the checkpoint is sound and leaves nothing to train. The coordinator cannot tell a
  // latecomer from a worker that resumes the job, so it lets either wait for more. A checkpoint
  // that cannot be loaded is left for an epoch to refuse.
  bool IsOver() {
    const Flags& flags = worker_.flags;
    // A second look could fail, if a longer run is replacing the files.
    if (flags.checkpoint && saved_step_ < flags.settings.steps) {
      const auto loaded = LoadCheckpoint(*flags.checkpoint, worker_.model.parameters(),
                                         worker_.recipe, /*held=*/flags.settings.steps - 1);
      if (loaded.ok()) saved_step_ = loaded->id.step;
    }
    return saved_step_ >= flags.settings.steps;
  }

  Ending NothingToTrain() {
    SayNothingToTrain(worker_, saved_step_);
    return Ending::kFinished;
  }

  // An alarm that came just before this is not lost: the epoch's first round returns it.
  std::stop_token WatchForFailure() {
    const std::lock_guard lock(mutex_);
    failure_ = {};
    return failure_.get_token();
  }

  absl::StatusOr<Ending> RunEpochs(Job& job) {
    while (true) {
      rank_ = job.rank();
      const int64_t steps_before = worker_.progress.counted();
      absl::StatusOr<Ending> ending = RunEpoch(job, worker_, WatchForFailure());
      if (!elastic_ && !ending.ok()) ending = CauseOf(ending.status(), job);
      const bool peer_stopped = ending.ok() && *ending == Ending::kStopped && CaughtSignal() == 0;
      if (peer_stopped && LauncherReplacesStoppedRanks()) ending = Ending::kChanged;
      if (worker_.progress.counted() > steps_before) fruitless_epochs_ = 0;
      if (ending.ok() ? *ending != Ending::kChanged : !MayRejoin(ending.status())) return ending;
      if (!ending.ok()) worker_.progress.Say("rejoining after " + Describe(ending.status()));

      if (const absl::Status status = Rejoin(job); !status.ok()) {
        absl::StatusOr<Ending> end = EndWait(status);
        // That a rank did not come back says less than how it went.
        const bool absent = !elastic_ && IsKind(end.status(), ErrorKind::kUnavailable);
        return absent && !ending.ok() ? ending : end;
      }
    }
  }

  // A rank that dies after it has entered a round lets that round end with its peers' report of the
  // broken connection. The next round shows the death.
  static absl::Status CauseOf(const absl::Status& failure, Job& job) {
    const bool is_gloos = absl::StrContains(failure.message(), "Gloo could not");
    if (!is_gloos || !IsKind(failure, ErrorKind::kArgument)) return failure;
    const absl::Status alive = job.Barrier("alive");
    return IsKind(alive, ErrorKind::kMembershipChanged) ? alive : failure;
  }

  bool MayRejoin(const absl::Status& failure) {
    if (!worker_.model.processor().status().ok()) return false;
    if (IsKind(failure, ErrorKind::kMembershipChanged)) return elastic_ || LauncherRestartsRanks();
    // A rank that is at fault exits, and an elastic job goes on without it.
    const bool passing = IsKind(failure, ErrorKind::kArgument) ||
                         IsKind(failure, ErrorKind::kStall) || IsKind(failure, ErrorKind::kOrder);
    return elastic_ && passing &&
           ++fruitless_epochs_ < kFruitlessEpochs * (worker_.progress.counted() > 0 ? 2 : 1);
  }

  absl::Status Rejoin(Job& job) {
    // A launcher that ends a failed job does so with a signal, and this rank has an error to print.
    const bool borrows_signals = CatchStopSignals();
    HeldState& holding = worker_.held;
    StartWaiting();
    // One shard is enough to count as a holder. PlanRecovery finds out whether they make a whole.
    absl::Status status =
        job.Rejoin(holding.newest ? std::optional<uint64_t>(holding.state.step) : std::nullopt);
    waiting_since_.reset();
    if (!status.ok()) return status;
    if (borrows_signals) ReleaseStopSignals();
    const std::vector<int> holders = job.holders();
    holding.newest = std::binary_search(holders.begin(), holders.end(), job.rank());
    return status;
  }

  // For a worker that got no epoch.
  absl::StatusOr<Ending> EndWait(const absl::Status& status) {
    if (IsKind(status, ErrorKind::kFinished)) {
      worker_.progress.Say("the job has finished without this worker: " + Describe(status));
      return Ending::kFinished;
    }
    if (!IsKind(status, ErrorKind::kUnavailable)) return status;
    if (IsOver()) return NothingToTrain();
    if (!elastic_ || CaughtSignal() == 0) return status;
    std::string words = "left on a signal, while waiting for an epoch";
    if (worker_.held.newest && !worker_.flags.checkpoint) {
      words += "; with no --checkpoint, step " + std::to_string(worker_.held.state.step) +
               " is lost unless other workers hold it";
    }
    worker_.progress.Say(words);
    return Ending::kLeft;
  }

  Worker& worker_;
  const bool elastic_;
  std::optional<Clock::time_point> waiting_since_;  // For an epoch.
  Clock::time_point looked_at_;                     // At the checkpoint.
  int64_t saved_step_ = 0;                          // What it last showed.
  int fruitless_epochs_ = 0;

  std::atomic<int> rank_ = -1;  // For the callbacks.
  std::mutex mutex_;
  std::stop_source failure_;  // The current epoch's. Guarded by mutex_.
};

}  // namespace

absl::StatusOr<Ending> JoinAndTrain(JobOptions options, Worker& worker) {
  absl::StatusOr<Ending> ending = Membership(worker).Run(std::move(options));
  const bool left = ending.ok() && *ending == Ending::kLeft;
  return left && LauncherReplacesStoppedRanks() ? Ending::kStopped : ending;
}

}  // namespace gradcoord::trainer
