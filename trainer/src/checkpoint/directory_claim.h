#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/core/descriptor.h"

namespace gradcoord::trainer {

// Who asks for a checkpoint directory. Claims that share `job` or `run` are from epochs of one job,
// whose coordinator lets only the latest make a round.
struct Claimant {
  uint64_t job = 0;      // A hash of its name and its coordinator's address.
  uint64_t run = 0;      // Job::run(), or 0 if there is none.
  uint64_t attempt = 0;  // Random, and new in each epoch.
};

// The right to replace a directory's manifest, which can be taken from a process that is frozen.
//
// A lock cannot be. So a claim is a folder, and every new manifest is renamed out of it: once the
// next claim has removed the folder, no call that its owner still has to make can succeed.
//
// Rank 0's CheckpointDirectory owns it, for one epoch, on the main thread.
class DirectoryClaim {
 public:
  // Makes the folder, and notes those of earlier claims. Refuses a directory that a live process of
  // another job has claimed. A file system without locks is trusted.
  static absl::StatusOr<std::unique_ptr<DirectoryClaim>> Create(
      const std::filesystem::path& directory, const Claimant& claimant);

  DirectoryClaim(const DirectoryClaim&) = delete;
  ~DirectoryClaim();

  // Removes the folders that Create noted. A round must come between the two: it shows that this
  // process had not been replaced when it looked, and so that none of them is its successor's.
  absl::Status RevokeOthers();

  // False once it has been revoked.
  bool Stands() const;

  // Where to write a file that is to become the directory's `name`.
  std::filesystem::path Draft(const std::string& name) const { return folder_ / name; }
  // Moves it there, if the claim stands.
  absl::Status Publish(const std::string& name) const;

 private:
  DirectoryClaim() = default;

  // Whether no other job's claim is alive.
  bool NoteOthers(const Claimant& claimant);

  std::filesystem::path directory_;
  std::filesystem::path folder_;
  Descriptor open_directory_{-1};  // For fsync.
  Descriptor folder_lock_{-1};
  std::vector<std::filesystem::path> others_;
};

// `the checkpoint directory "PATH" PROBLEM`
absl::Status RefuseDirectory(const std::filesystem::path& path, const std::string& problem);

}  // namespace gradcoord::trainer
