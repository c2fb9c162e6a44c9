#pragma once

#include <cuda_runtime.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "allocations.h"
#include "emulation.h"

// No stream waits for another unless it is told to, not even for the default one.
struct EmulatedStream {
  int device = 0;
  std::deque<std::function<void()>> queue;
  size_t finished = 0;
  bool running = false;  // Its first item has begun.
  bool held = false;
  bool has_thread = false;
  bool capturing = false;
  gradcoord::emulation::Graph captured;

  size_t end() const { return finished + queue.size(); }
};

// What the runtime's calls and the streams share. Every function below but State needs the mutex.
namespace gradcoord::emulation {

struct Runtime {
  Runtime() {
    for (int device = 0; device < kDevices; ++device) streams.push_back({device});
  }

  std::mutex mutex;  // A stream's work holds it too, except while it sleeps.
  std::condition_variable_any streams_changed;
  std::deque<EmulatedStream> streams;  // Each device's default one comes first.
  Allocations allocations;
  std::array<bool, kDevices> has_context{};  // An element's address is that context's handle.
  bool shares_host_memory = false;
  bool drives_display = false;
  int running_device = 0;
  Counts counts;
  int calls_to_failure = -1;
  cudaError_t failure = cudaSuccess;
};

Runtime& State();
inline thread_local int current_device = 0;

EmulatedStream& Resolve(cudaStream_t stream);
cudaError_t Queue(cudaStream_t handle, std::function<void()> work);

// Returns when the stream has finished `position` items. The second is a wait of the host's.
void RunTo(EmulatedStream& stream, size_t position);
void WaitFor(EmulatedStream& stream, size_t position);

// Inside a stream's work: lets the host and the other streams go on during `call`.
void Unlocked(const std::function<void()>& call);

}  // namespace gradcoord::emulation
