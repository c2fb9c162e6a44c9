#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <functional>

// Two emulated GPUs, which behave as awkwardly as real ones may:
//
// - Work on a stream runs only when something waits for it.
// - Memory from cudaMalloc starts as rubbish, and faults if the host touches it.
// - A warp runs as far as it can before the next begins, and their order changes with each block.
// - A misaligned vector, a vector or an atomic outside the device's memory, and a barrier or a
//   warp's reduction or shuffle that some threads miss all stop the program.
namespace gradcoord::emulation {

inline constexpr int kDevices = 2;

struct Counts {
  int calls = 0;  // Of the runtime.
  int allocations = 0;
  int launches = 0;
  int readbacks = 0;  // Copies to the host.
  size_t readback_bytes = 0;
  int waits = 0;  // That had queued work to wait for.
};

// What has happened since the last call.
Counts TakeCounts();

// Makes one call of the runtime fail, after `calls` more have passed. A negative number cancels it.
void FailAfter(int calls, cudaError_t code);

// Makes the stream say that it is capturing a graph, or that it is not.
void SetCapturing(cudaStream_t stream, bool capturing);

// As in a new process, no device has a context until cudaSetDevice names it.
void ForgetContexts();

// For an emulated library. Its work may touch device memory, and must not call the runtime.
cudaError_t QueueWork(std::function<void()> work, cudaStream_t stream);
bool IsDeviceMemory(int device, const void* data, size_t bytes);

}  // namespace gradcoord::emulation
