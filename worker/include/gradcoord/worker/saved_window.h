#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/core/shard.h"
#include "gradcoord/v1/saved.pb.h"
#include "gradcoord/worker/saved_file.h"
#include "gradcoord/worker/window_totals.h"

// The file of one rank's window, for an Accumulator and a PyTorch Stepper alike. Any thread may
// call these. Not part of the public interface.
//
// A `form` is a SavedWindow that has only what the window's owner is like: its layout, its settings
// and its tensors' names, sizes and types.
namespace gradcoord::worker {

inline constexpr SavedFile::Format kAccumulatorWindow{"window", 1};
inline constexpr SavedFile::Format kStepperWindow{"torch-window", 3};

v1::SavedLayout DescribeLayout(int rank, int world_size, std::span<const Shard> shards);

// `form` also says which tensors are present, and has the history of spikes. `tensors` has a
// section for each, empty if it is not.
absl::Status SaveWindow(const std::filesystem::path& path, SavedFile::Format format,
                        v1::SavedWindow form, const WindowTotals& totals,
                        std::vector<SavedFile::Section> tensors);

struct LoadedWindow {
  SavedFile file;
  v1::SavedWindow saved;
  WindowTotals totals;
  std::vector<SavedFile::Section> tensors;  // In `file`, in the order of the form's.

  // Whether the tensor's section has indices and values, whose lengths its reader must check.
  bool IsSparse(const v1::SavedWindow::Tensor& tensor) const {
    return tensor.present() && tensor.sparse_dimensions() != 0 && file.version() >= 3;
  }
};

// Reads and checks the whole file. If the form's loss scale is 0, the file may have any.
absl::StatusOr<LoadedWindow> LoadWindow(const std::filesystem::path& path, SavedFile::Format format,
                                        const v1::SavedWindow& form);

}  // namespace gradcoord::worker
