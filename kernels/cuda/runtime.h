#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>

#include "cuda/launch.h"
#include "gradcoord/core/error.h"

// Returns the error, if there is one, of a call that gives std::optional<Error>.
#define GRADCOORD_TRY(call)                      \
  do {                                           \
    if (auto failure = (call)) return (failure); \
  } while (false)

// The same for a call of the CUDA runtime, made for `device`.
#define GRADCOORD_CUDA(device, function, ...) \
  GRADCOORD_TRY(::gradcoord::kernels::cuda::Check(function(__VA_ARGS__), #function, device))

namespace gradcoord::kernels::cuda {

// A failure is reported here alone, and is not left for the caller's next cudaGetLastError.
std::optional<Error> Check(cudaError_t code, const char* call, int device);

// A graph would replay a table that has since been overwritten, and cannot hold a wait. `device` is
// current.
std::optional<Error> CheckNotCapturing(int device, cudaStream_t stream);

// Whether the process has a context on `device`. Asking makes none.
std::optional<Error> HasContext(int device, bool& has);

// Runs `body` with `device` current for the calling thread, and puts back what the thread had.
std::optional<Error> OnDevice(int device, const std::function<std::optional<Error>()>& body);

// Launches a kernel over `tiles`. `max_blocks` is that of CudaOptions, and `device` is current.
template <typename Argument>
std::optional<Error> Queue(const KernelOf<Argument>& kernel, Argument argument, int64_t tiles,
                           int max_blocks, int device, cudaStream_t stream) {
  if (max_blocks <= 0) {
    GRADCOORD_CUDA(device, cudaDeviceGetAttribute, &max_blocks, cudaDevAttrMultiProcessorCount,
                   device);
    max_blocks *= kernel.resident_blocks;
  }
  void* arguments[] = {&argument};
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(tiles, max_blocks));
  // CUDA 12.0's headers cannot deduce a kernel's type.
  const cudaError_t code = cudaLaunchKernel<void(Argument)>(
      kernel.function, dim3(blocks), dim3(kBlockThreads), arguments, 0, stream);
  return Check(code, "cudaLaunchKernel", device);
}

}  // namespace gradcoord::kernels::cuda
