#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/worker/group.h"
#include "gradcoord/worker/saved_window.h"

namespace gradcoord::worker {

// One rank's part of a set of saved windows. The ranks write their files one by one, so a crash can
// leave some a save ahead. Each rank therefore keeps beside PATH:
//
//   PATH.previous   the save before it
//   PATH.older      if that is not it, the last save that every rank is known to have made
//
// The ranks save at the same moments, so one of the three is always common to all. An Accumulator
// or a Stepper owns it, and calls it from one thread at a time. Not part of the public interface.
class WindowFiles {
 public:
  using Path = std::filesystem::path;

  explicit WindowFiles(SavedFile::Format format) : format_(format) {}

  // As SaveWindow. It is no round, so it works when another rank has died.
  absl::Status Save(const Path& path, v1::SavedWindow form, const WindowTotals& totals,
                    std::vector<SavedFile::Section> tensors);

  // A round has ended, and so every rank has made the saves that this one has.
  void OnRound() { saved_since_round_.clear(); }

  // Save between two rounds, which give the files their `moment` and every rank the outcome.
  absl::Status SaveTogether(Group& group, const Path& path, v1::SavedWindow form,
                            const WindowTotals& totals, std::vector<SavedFile::Section> tensors);

  // Rounds, which find the newest save that all ranks have. It changes no file. If it succeeds the
  // caller must make one more round, in which another rank may yet refuse its file.
  absl::StatusOr<LoadedWindow> Load(Group& group, const Path& path, const v1::SavedWindow& form);

 private:
  std::error_code KeepEarlier(const Path& path);

  SavedFile::Format format_;
  // The paths in these are absolute.
  std::set<Path> saved_since_round_;
  std::map<Path, Path> loaded_instead_;  // For a path that was a save ahead of the other ranks.
};

}  // namespace gradcoord::worker
