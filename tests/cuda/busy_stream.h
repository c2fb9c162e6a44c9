#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <random>
#include <thread>
#include <vector>

#include "cuda/gpu_tensor.h"
#include "emulation.h"
#include "gradcoord/kernels/queued_passes.h"

namespace gradcoord::test {

// Whether `condition` comes to hold. The limit only keeps a failure from hanging.
inline bool Eventually(const std::function<bool()>& condition) {
  const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > limit) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

inline std::vector<float> Normal(size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

// An emulated stream that runs behind the host, with room for a step's scalars. While it is held,
// a host that waited for it would never return.
class BusyStream {
 public:
  explicit BusyStream(int device = 0)
      : device_(device), stream_(NewStream(device)), scalars_(Put(std::vector<float>(8, -1))) {
    emulation::RunBehindHost(stream_);
  }

  cudaStream_t handle() const { return stream_; }
  GpuFloats Put(const std::vector<float>& values) const {
    return GpuFloats(values, device_, stream_);
  }

  void Hold() const { emulation::SetHeld(stream_, true); }
  void Release() const { emulation::SetHeld(stream_, false); }
  bool IsIdle() const { return emulation::IsIdle(stream_); }
  // Whether it gets through its work, with no wait of the host's to help it.
  bool RunsDry() const {
    Release();
    return Eventually([&] { return IsIdle(); });
  }

  const TensorView& scalars() const { return scalars_.view(); }
  StepScalars ReadScalars() const {
    StepScalars read;
    Require(Gpu()->CopyToHost(scalars(), &read));
    return read;
  }

 private:
  int device_;
  cudaStream_t stream_;
  GpuFloats scalars_;
};

}  // namespace gradcoord::test
