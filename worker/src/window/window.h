#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "gradcoord/worker/saved_window.h"
#include "window/tensor_set.h"

namespace gradcoord::worker {

// All of an accumulator that changes, and so all that is saved. Its Accumulation owns it.
struct Window {
  TensorSet sums;
  std::vector<bool> present;  // A tensor that is not holds stale values.
  WindowTotals totals;

  // Keeps the statistics.
  void Clear() {
    present.assign(sums.size(), false);
    totals.loss.Clear();
  }

  absl::Status Save(const std::filesystem::path& path, v1::SavedWindow form) const;

  // Only a GPU can fail it, and the window is then left empty.
  std::optional<Error> Restore(const LoadedWindow& loaded);
};

}  // namespace gradcoord::worker
