#pragma once

#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/core/descriptor.h"

namespace gradcoord {

// Who writes to a checkpoint folder. Claimants that share `job` or `run` are from epochs of one
// job, whose coordinator lets only the latest make a round.
struct Claimant {
  static uint64_t HashJob(const std::string& name, const std::string& address);

  uint64_t job = 0;      // From HashJob. With 0 it keeps no other job out.
  uint64_t run = 0;      // Job::run(), or 0 if there is none.
  uint64_t attempt = 0;  // From NewAttempt.
};

// What is known of a state that is to be saved.
struct StateHealth {
  bool finite_parameters = true;
  std::optional<bool> finite_step;  // Whether the last step's gradient was.
  bool has_nan = false;             // Anywhere, as in batch statistics.
};

// The rules by which files become a checkpoint, for the reference worker and the PyTorch loop.
//
// A frozen process keeps its locks, and can wake between any two system calls. So the right to
// publish is a subfolder, a claim, and a checkpoint appears by one rename of the claim or out of
// it. Once a later epoch has taken the claim away, no call that its owner has still to make can
// publish.
//
// It makes no rounds. FenceFolder (checkpoint_saver.h) puts one between BeginFence and
// CompleteFence, and another must come between the ranks' writes and their publication. A trainer
// owns it and calls it from one thread at a time, though any may call PublishStep. Rank 0 alone
// fences and publishes. Its errors are ArgumentErrors that name the folder.
class CheckpointFolder {
 public:
  explicit CheckpointFolder(std::filesystem::path path) : path_(std::move(path)) {}
  CheckpointFolder(const CheckpointFolder&) = delete;
  ~CheckpointFolder() { Release(); }

  const std::filesystem::path& path() const { return path_; }

  // Creates it if need be, and refuses one that this process may not write.
  absl::Status Make() const;

  // At an epoch's start, notes all claims but this object's. Refuses a folder that a live process
  // of another job has claimed. A file system without locks is trusted.
  absl::Status BeginFence(const Claimant& claimant);
  // Takes those claims away. The round before it shows that this process had not been replaced when
  // it looked, and so that none of them is its successor's.
  absl::Status CompleteFence();

  // A random number that a round carries exactly.
  static uint64_t NewAttempt();
  static std::string ClaimName(const Claimant& claimant);

  // Makes a claim, in place of any that this object has, and holds it until Release. A forked
  // child cannot release it.
  absl::Status Claim(const Claimant& claimant);
  void Release();
  const std::filesystem::path& claim() const { return claim_; }
  bool ClaimStands() const;

  // For a checkpoint that one file names: moves that file, which is synced, out of the claim and
  // over the last.
  absl::Status PublishFile(const std::string& name) const;

  // For checkpoints that are folders, of which the highest step counts: makes `draft`, a folder of
  // synced files inside a claim, that of `step` unless there is one as new, and removes all but the
  // newest `keep`.
  //
  // A state with any sign of divergence is doubtful, and displaces only other doubtful ones. One
  // whose parameters are not finite, with no finite step to show that they work, does not follow a
  // sound one at all: then this returns false.
  absl::StatusOr<bool> PublishStep(const std::filesystem::path& draft, int64_t step, size_t keep,
                                   StateHealth health) const;
  static std::string StepName(int64_t step);
  absl::StatusOr<std::vector<int64_t>> Steps() const;  // Ascending.
  absl::StatusOr<int64_t> NewestStep() const;          // Or -1.
  bool IsDoubtful(int64_t step) const;

  // `cannot use the checkpoint directory: "PATH" PROBLEM`
  absl::Status Refuse(const std::string& problem) const;

 private:
  absl::Status Written(std::error_code error) const;
  absl::Status Remove(const std::filesystem::path& folder) const;

  std::filesystem::path path_;
  std::filesystem::path claim_;  // Or empty.
  Descriptor lock_{-1};          // On the claim. It shows other jobs that this one lives.
  std::vector<std::filesystem::path> others_;
  pid_t process_ = getpid();
};

}  // namespace gradcoord
