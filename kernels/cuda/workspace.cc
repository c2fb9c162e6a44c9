#include "cuda/workspace.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda/runtime.h"

namespace gradcoord::kernels::cuda {

Workspace::~Workspace() {
  if (events_[0] == nullptr) return;
  // A failure has nobody to go to, and is usual once the process has begun to exit.
  OnDevice(device_, [this]() -> std::optional<Error> {
    GRADCOORD_TRY(FreeMemory());
    for (cudaEvent_t event : events_) {
      if (event != nullptr) GRADCOORD_CUDA(device_, cudaEventDestroy, event);
    }
    return std::nullopt;
  });
}

std::optional<Error> Workspace::Take(size_t bytes, Slot& slot) {
  if (bytes > slot_bytes_) GRADCOORD_TRY(Grow(bytes));
  GRADCOORD_CUDA(device_, cudaEventSynchronize, events_[next_]);
  slot = {static_cast<std::byte*>(host_memory_) + next_ * slot_bytes_,
          static_cast<std::byte*>(device_memory_) + next_ * slot_bytes_, events_[next_]};
  next_ = (next_ + 1) % kSlots;
  return std::nullopt;
}

std::optional<Error> Workspace::Grow(size_t bytes) {
  for (cudaEvent_t& event : events_) {
    if (event != nullptr) continue;
    GRADCOORD_CUDA(device_, cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
  }
  GRADCOORD_TRY(FreeMemory());
  const size_t rounded = std::bit_ceil(std::max<size_t>(bytes, 4096));
  GRADCOORD_CUDA(device_, cudaMallocHost, &host_memory_, kSlots * rounded);
  GRADCOORD_CUDA(device_, cudaMalloc, &device_memory_, kSlots * rounded);
  slot_bytes_ = rounded;
  return std::nullopt;
}

std::optional<Error> Workspace::FreeMemory() {
  for (cudaEvent_t event : events_) {
    if (event != nullptr) GRADCOORD_CUDA(device_, cudaEventSynchronize, event);
  }
  slot_bytes_ = 0;
  GRADCOORD_CUDA(device_, cudaFree, std::exchange(device_memory_, nullptr));
  GRADCOORD_CUDA(device_, cudaFreeHost, std::exchange(host_memory_, nullptr));
  return std::nullopt;
}

}  // namespace gradcoord::kernels::cuda
