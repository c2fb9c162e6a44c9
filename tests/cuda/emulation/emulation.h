#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <functional>
#include <vector>

// Two emulated GPUs, which behave as awkwardly as real ones may:
//
// - Work on a stream runs only when something waits for it, or else behind the host.
// - Memory from cudaMalloc starts as rubbish, and faults if the host touches it.
// - A warp runs as far as it can before the next begins, and their order changes with each block.
// - A misaligned vector, a vector or an atomic outside the device's memory, and a barrier or a
//   warp's reduction or shuffle that some threads miss all stop the program. So does a call of
//   the runtime from a host function.
// - While a graph is captured, waiting fails, and so does allocating in any but the relaxed mode.
namespace gradcoord::emulation {

inline constexpr int kDevices = 2;

struct Counts {
  int calls = 0;  // Of the runtime.
  int allocations = 0;
  int launches = 0;
  int uploads = 0;    // Copies from the host.
  int readbacks = 0;  // Copies to the host.
  size_t readback_bytes = 0;
  int waits = 0;  // That had queued work to wait for.
};

// What has happened since the last call.
Counts TakeCounts();

// Makes one call of the runtime fail, after `calls` more have passed. A negative number cancels it.
void FailAfter(int calls, cudaError_t code);

// From now on a thread of its own runs the stream's work as it comes, as a card would.
void RunBehindHost(cudaStream_t stream);

// While it is held, the stream begins no further work, as if it were busy. Waiting for it blocks.
void SetHeld(cudaStream_t stream, bool held);

// Whether the stream has finished all its work. It is no call of the runtime.
bool IsIdle(cudaStream_t stream);

// While a stream is capturing, its work goes into a graph, which ending the capture returns.
using Graph = std::vector<std::function<void()>>;
Graph SetCapturing(cudaStream_t stream, bool capturing);
void Replay(const Graph& graph, cudaStream_t stream);

// From now on ordinary memory counts as managed, so that a library's can stand for a GPU's.
void ShareHostMemory();

// Whether the devices say that their kernels have a time limit.
void SetDrivesDisplay(bool drives);

// As in a new process, no device has a context until cudaSetDevice names it.
void ForgetContexts();

// For an emulated library. Its work may touch device memory, and must not call the runtime.
cudaError_t QueueWork(std::function<void()> work, cudaStream_t stream);
bool IsDeviceMemory(int device, const void* data, size_t bytes);

}  // namespace gradcoord::emulation
