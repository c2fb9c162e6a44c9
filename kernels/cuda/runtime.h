#pragma once

#include <cuda_runtime.h>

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

// Makes a device current for the calling thread, and puts back what the thread had.
class DeviceSwitch {
 public:
  [[nodiscard]] std::optional<Error> Enter(int device);
  [[nodiscard]] std::optional<Error> Leave() const;  // After an Enter that succeeded.

 private:
  bool switched_ = false;
  int own_device_ = 0;
  void* own_context_ = nullptr;  // Null if the thread has not used CUDA.
};

// Runs `body` with `device` current.
template <typename Body>
std::optional<Error> OnDevice(int device, const Body& body) {
  DeviceSwitch current;
  GRADCOORD_TRY(current.Enter(device));
  std::optional<Error> error = body();
  std::optional<Error> restored = current.Leave();
  if (error) return error;
  return restored;
}

}  // namespace gradcoord::kernels::cuda
