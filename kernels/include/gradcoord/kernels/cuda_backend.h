#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "gradcoord/kernels/backend.h"
#include "gradcoord/kernels/queued_passes.h"

namespace gradcoord::kernels {

// The passes over tensors on any of this process's GPUs, and the memory calls that go with them.
//
// Work is queued on each view's stream. Scale, Add, Project and QueueRead return once it is queued;
// the other calls wait for it. A task runs on its target's stream, and is ordered with its source's
// too. Both are on one device. The caller's current device is left as it was. A failed CUDA call is
// an ArgumentError that names it.
//
// A null stream is the legacy default one. Several devices or streams are read one after another.
// Four passes can be queued on a device, and a fifth waits for the first. A card that holds none of
// the tensors is given no context, so do not count on card 0 being current: call cudaSetDevice.
class CudaBackend : public Backend {
 public:
  // Sets `memory` to `bytes` of zeros on the device, aligned to 256. It may outlive the back end.
  [[nodiscard]] virtual std::optional<Error> Allocate(int device, size_t bytes,
                                                      std::shared_ptr<void>& memory) = 0;

  // Waits for the work on a stream. For the per-thread stream, that is any thread's.
  [[nodiscard]] virtual std::optional<Error> Wait(Place place) = 0;

  // Copy view.bytes() bytes.
  [[nodiscard]] virtual std::optional<Error> CopyToHost(const TensorView& view, void* host) = 0;
  [[nodiscard]] virtual std::optional<Error> CopyFromHost(const void* host,
                                                          const TensorView& view) = 0;

  // Whether the driver kills a kernel that runs for seconds, as on a card that drives a display.
  [[nodiscard]] virtual std::optional<Error> HasTimeLimit(Device device, bool& has_limit) = 0;

  // Queues a step's read pass and fetches, and sets `passes` to the rest of it. It waits only if 32
  // steps are queued already, and allocates only if no finished step has left it room. A stream
  // that is capturing a graph is refused, unless the work can `decide`.
  [[nodiscard]] virtual std::optional<Error> QueueRead(const QueuedWork& work,
                                                       std::shared_ptr<QueuedPasses>& passes) = 0;

 protected:
  CudaBackend() : Backend(DeviceType::kCuda) {}
};

// Choices that change the CUDA back end's speed and never its results.
struct CudaOptions {
  int max_blocks = 0;  // In a launch; 0 for as many as the device runs at once.
};

// Sets `backend`, or says why no GPU can be used: no driver, no card, or a build without nvcc.
[[nodiscard]] std::optional<Error> MakeCudaBackend(std::unique_ptr<CudaBackend>& backend,
                                                   const CudaOptions& options = {});

}  // namespace gradcoord::kernels
