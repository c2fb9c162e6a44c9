#pragma once

#include <cuda_runtime.h>

#include <optional>
#include <string>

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

inline std::optional<Error> Check(cudaError_t code, const char* call, int device) {
  if (code == cudaSuccess) return std::nullopt;
  return Error{ErrorKind::kArgument, std::string(call) + " failed on cuda:" +
                                         std::to_string(device) + ": " + cudaGetErrorString(code)};
}

// Runs `body` with `device` current, and then gives the thread its own device back.
template <typename Body>
std::optional<Error> OnDevice(int device, const Body& body) {
  int own = 0;
  GRADCOORD_CUDA(device, cudaGetDevice, &own);
  if (own == device) return body();
  GRADCOORD_CUDA(device, cudaSetDevice, device);
  std::optional<Error> error = body();
  std::optional<Error> restored = Check(cudaSetDevice(own), "cudaSetDevice", own);
  if (error) return error;
  return restored;
}

}  // namespace gradcoord::kernels::cuda
