#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "gradcoord/v1/saved.pb.h"
#include "gradcoord/worker/accumulator.h"
#include "gradcoord/worker/saved_file.h"
#include "window/tensor_set.h"

namespace gradcoord::worker {

// All of an accumulator that changes, and so all that is saved. Its Accumulation owns it.
struct Window {
  TensorSet sums;
  std::vector<bool> present;  // A tensor that is not holds stale values.
  LossTotals loss;
  Tally tally;

  // Keeps the tally.
  void Clear() {
    present.assign(sums.size(), false);
    loss.Clear();
  }
};

// What a saved window must share with the accumulator that restores it.
struct WindowKind {
  AccumulatorOptions options;
  std::optional<v1::SavedLayout> layout;
  bool unreduced = false;
};

absl::Status SaveWindow(const std::filesystem::path& path, const WindowKind& kind,
                        const Window& window);

// A saved window that has passed every check.
struct LoadedWindow {
  SavedFile file;
  std::vector<bool> present;
  LossTotals loss;
  Tally tally;

  // Only a GPU can fail it, and the window is then left empty.
  std::optional<Error> CopyTo(Window& window) const;
};

absl::StatusOr<LoadedWindow> LoadWindow(const std::filesystem::path& path, const WindowKind& kind,
                                        const TensorSet& sums);

}  // namespace gradcoord::worker
