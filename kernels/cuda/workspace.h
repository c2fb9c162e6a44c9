#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstddef>
#include <optional>

#include "gradcoord/core/error.h"

namespace gradcoord::kernels::cuda {

// One device's room for tables and results. It is a ring of slots, so that a pass can be queued
// while earlier ones are still waiting to read theirs. The device is current during every call.
class Workspace {
 public:
  // Equally long, in pinned memory and on the device.
  struct Slot {
    std::byte* host = nullptr;
    std::byte* device = nullptr;
    cudaEvent_t event = nullptr;  // Whoever takes the slot records this after its last use.
  };

  explicit Workspace(int device) : device_(device) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  // Waits for the oldest slot. Allocates only if `bytes` is more than ever before.
  [[nodiscard]] std::optional<Error> Take(size_t bytes, Slot& slot);

 private:
  static constexpr size_t kSlots = 4;

  std::optional<Error> Grow(size_t bytes);
  std::optional<Error> FreeMemory();

  const int device_;
  size_t slot_bytes_ = 0;
  void* host_memory_ = nullptr;
  void* device_memory_ = nullptr;
  std::array<cudaEvent_t, kSlots> events_{};
  size_t next_ = 0;
};

}  // namespace gradcoord::kernels::cuda
