#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "gradcoord/worker/checkpoint_folder.h"
#include "gradcoord/worker/job.h"

// When checkpoints are written, and the rounds that go with a CheckpointFolder's rules. Every rank
// makes the calls that take a job. agreement.h says what a refusal is.
namespace gradcoord {

Claimant NewClaimant(const Job& job);

struct Fence {
  Claimant first;       // Rank 0's.
  absl::Status status;  // Of this rank's own work, which the caller's next round must tell.
};

// One round, around which rank 0 claims the folder and takes it from earlier epochs.
absl::StatusOr<Fence> FenceFolder(Job& job, CheckpointFolder& folder, const Claimant& own);

// One round after a save that failed, and a pause if every rank is willing to try again.
absl::StatusOr<bool> AgreeToRetry(Job& job, bool is_willing);

inline bool IsCheckpointDue(int64_t step, int64_t last, int64_t every) {
  return step / every > last / every;
}

// One rank's share of a checkpoint, on its way to the disk. The saver shares it with a thread of
// the trainer's, which makes no round. That thread writes the rank's files in path(), and calls
// AwaitParts. If that is true it adds what joins the parts, and calls Publish. It always calls End.
class CheckpointDraft {
 public:
  const std::filesystem::path& path() const { return path_; }  // Perhaps not yet made.
  int64_t step() const { return step_; }
  bool is_cancelled() const { return is_cancelled_; }
  bool is_written() const { return is_written_; }  // Or failed, as far as this rank's files go.

  // Whether this rank is to publish. If so it has waited until `count` files match `pattern`, and
  // for the draft before.
  absl::StatusOr<bool> AwaitParts(const std::string& pattern, size_t count);
  absl::StatusOr<bool> Publish(StateHealth health);  // As CheckpointFolder::PublishStep.
  // Returns what to warn of, which is nothing once it is cancelled.
  std::string Fail(const std::string& reason);
  void End();

 private:
  friend class CheckpointSaver;
  using Clock = std::chrono::steady_clock;

  std::filesystem::path folder() const { return path_.parent_path().parent_path(); }

  std::filesystem::path path_;
  int64_t step_ = 0;
  size_t keep_ = 0;
  bool publishes_ = false;
  size_t bytes_ = 0;                          // Only the saver's thread uses it,
  std::shared_ptr<CheckpointDraft> earlier_;  // and only the writer's this.
  std::string problem_;                       // Read it only once has_failed_.
  std::atomic<bool> is_cancelled_, is_written_, has_failed_, is_published_, is_over_;
  std::atomic<Clock::time_point> deadline_ = Clock::time_point::max();  // For the others' files.
};

// Saves an elastic job's state behind the training, as one folder for each step. A process keeps
// one through all its epochs, and calls it from its training thread.
class CheckpointSaver {
 public:
  struct Options {
    int64_t every = 100;
    size_t keep = 2;
    std::chrono::milliseconds patience = std::chrono::minutes(10);  // With a disk that fails.
    std::function<void(const std::string&)> warn = [](const std::string&) {};
    std::function<bool()> interrupted = [] { return false; };  // Ends a wait as Unavailable.
  };

  // Copies this rank's share, starts the thread that writes it, and returns the copy's size.
  using Begin = absl::FunctionRef<size_t(std::shared_ptr<CheckpointDraft>)>;

  CheckpointSaver(std::filesystem::path path, Options options)
      : folder_(std::move(path)), options_(std::move(options)) {}

  const CheckpointFolder& folder() const { return folder_; }

  // Takes the folder at an epoch's start, and returns its newest step. One that cannot be written
  // is a refusal, unless holders have the state.
  absl::StatusOr<std::optional<int64_t>> Open(Job& job);

  // With `is_urgent`, any step is due that has no checkpoint, written or begun.
  bool IsDue(int64_t step, bool is_urgent) const {
    return IsCheckpointDue(step, begun_, is_urgent ? 1 : options_.every);
  }
  // One round. While the disk is behind, copies of a small state queue, and other saves are put
  // off.
  absl::StatusOr<bool> HasRoom(Job& job, int64_t step);
  absl::Status SaveSoon(Job& job, int64_t step, Begin begin);

  // Sees the drafts to their end, and returns whether `step` is saved.
  absl::StatusOr<bool> Settle(Job& job, int64_t step);
  // After Settle. With `insist` it tries until its patience ends, and that is a refusal.
  absl::Status SaveNow(Job& job, int64_t step, bool insist, Begin begin);
  // Between epochs, of a whole state, unless there is one as new. Others may be doing the same.
  absl::Status SaveAlone(int64_t step, Begin begin);

  void Cancel();         // Gives up what is being written, without waiting.
  absl::Status Close();  // Lets it finish, and frees the folder.

 private:
  // Returns this rank's problem, if it has one.
  absl::StatusOr<std::string> Take(Job& job);
  void Start(std::filesystem::path path, int64_t step, bool publishes, Begin begin);
  bool Collect(const CheckpointDraft& draft);  // Whether it is over. Notes what it has saved.
  // Both are false if they are interrupted. Finish gives the other ranks' files `patience`, from
  // when this rank's are written.
  bool Await(const std::atomic<bool>& flag) const;
  bool Finish(std::chrono::seconds patience);
  bool HasFailed() const;
  void WarnOf(const std::string& problem) const;

  CheckpointFolder folder_;
  Options options_;
  std::optional<Claimant> claimant_;  // This process's.
  std::filesystem::path claim_;       // Rank 0's, in which all write. Empty on all ranks or none.
  std::vector<std::shared_ptr<CheckpointDraft>> drafts_;
  int count_ = 0;      // Of the epoch's drafts.
  int64_t begun_ = 0;  // The last step that was.
  int64_t saved_ = 0;  // Only rank 0 knows of those since Open.
};

}  // namespace gradcoord
