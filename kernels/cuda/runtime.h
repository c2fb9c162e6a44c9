#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <optional>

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

}  // namespace gradcoord::kernels::cuda
