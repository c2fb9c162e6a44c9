#include "cuda/runtime.h"

#include <string>

namespace gradcoord::kernels::cuda {
namespace {

// One of the driver's functions, found through the runtime so that no program links the driver.
// The two number their errors alike.
template <typename... Arguments>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name) : name_(name) {
#if CUDART_VERSION >= 12050
    found_ = cudaGetDriverEntryPointByVersion(name, &address_, 12000, cudaEnableDefault);
#else
    found_ = cudaGetDriverEntryPoint(name, &address_, cudaEnableDefault);
#endif
    if (found_ == cudaSuccess && address_ == nullptr) found_ = cudaErrorInsufficientDriver;
  }

  std::optional<Error> Call(int device, Arguments... arguments) const {
    GRADCOORD_TRY(Check(found_, name_, device));
    const auto function = reinterpret_cast<int (*)(Arguments...)>(address_);
    return Check(static_cast<cudaError_t>(function(arguments...)), name_, device);
  }

 private:
  const char* name_;
  void* address_ = nullptr;
  cudaError_t found_ = cudaSuccess;
};

// cudaSetDevice makes a context, of hundreds of megabytes, and a thread that never chose a device
// is said to have card 0. So the runtime is told only of a device that has one, as in PyTorch.
std::optional<Error> Restore(int device, void* context) {
  bool has_context = false;
  std::optional<Error> error = HasContext(device, has_context);
  if (has_context) error = Check(cudaSetDevice(device), "cudaSetDevice", device);
  static const DriverFunction<void*> kSetCurrent("cuCtxSetCurrent");
  GRADCOORD_TRY(kSetCurrent.Call(device, context));
  return error;
}

}  // namespace

std::optional<Error> Check(cudaError_t code, const char* call, int device) {
  if (code == cudaSuccess) return std::nullopt;
  cudaGetLastError();
  return Error{ErrorKind::kArgument, std::string{call} + " failed on cuda:" +
                                         std::to_string(device) + ": " + cudaGetErrorString(code)};
}

std::optional<Error> CheckNotCapturing(int device, cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  GRADCOORD_CUDA(device, cudaStreamIsCapturing, stream, &status);
  if (status == cudaStreamCaptureStatusNone) return std::nullopt;
  return Error{ErrorKind::kArgument,
               "a stream of cuda:" + std::to_string(device) +
                   " is capturing a CUDA graph, which cannot hold gradcoord's work. Make this call "
                   "outside the capture"};
}

std::optional<Error> HasContext(int device, bool& has) {
  static const DriverFunction<int, unsigned*, int*> kGetState("cuDevicePrimaryCtxGetState");
  unsigned flags = 0;
  int active = 0;
  GRADCOORD_TRY(kGetState.Call(device, device, &flags, &active));
  has = active != 0;
  return std::nullopt;
}

std::optional<Error> OnDevice(int device, const std::function<std::optional<Error>()>& body) {
  int own_device = 0;
  void* own_context = nullptr;  // Null if the thread has not used CUDA.
  // The runtime is asked first, because it refuses cleanly once the process has begun to exit.
  GRADCOORD_CUDA(device, cudaGetDevice, &own_device);
  static const DriverFunction<void**> kGetCurrent("cuCtxGetCurrent");
  GRADCOORD_TRY(kGetCurrent.Call(device, &own_context));
  if (own_device == device && own_context != nullptr) return body();
  GRADCOORD_CUDA(device, cudaSetDevice, device);
  std::optional<Error> error = body();
  std::optional<Error> restored = Restore(own_device, own_context);
  return error ? error : restored;
}

}  // namespace gradcoord::kernels::cuda
