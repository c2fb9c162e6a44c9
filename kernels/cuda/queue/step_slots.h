#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "gradcoord/kernels/queued_passes.h"

namespace gradcoord::kernels::cuda {

class StepSlot;

// The memory of a back end's queued steps. A slot serves one step at a time, and keeps its tables
// on the device for the next step that has the same tensors. Its back end makes one call at a time.
class StepSlots {
 public:
  // `max_blocks` is that of CudaOptions.
  explicit StepSlots(int max_blocks) : max_blocks_(max_blocks) {}

  // As CudaBackend::QueueRead. The device is current.
  [[nodiscard]] std::optional<Error> QueueRead(const QueuedWork& work,
                                               std::shared_ptr<QueuedPasses>& passes);

 private:
  // So far may the host run ahead before it waits.
  static constexpr size_t kMostSlots = 32;

  std::optional<Error> Take(const QueuedWork& work, std::shared_ptr<StepSlot>& slot);

  const int max_blocks_;
  std::vector<std::shared_ptr<StepSlot>> slots_;  // The one that was used longest ago comes first.
};

}  // namespace gradcoord::kernels::cuda
