#pragma once

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>
#include <vector>

#include "gradcoord/core/check.h"
#include "gradcoord/kernels/cuda_backend.h"

// Tensors in device memory, for tests that cannot go on if it fails them.
namespace gradcoord::test {

inline void Require(const std::optional<Error>& error) {
  if (!error) return;
  std::fprintf(stderr, "%s\n", error->message.c_str());
  std::exit(1);
}

inline std::unique_ptr<kernels::CudaBackend> Gpu(const kernels::CudaOptions& options = {}) {
  std::unique_ptr<kernels::CudaBackend> backend;
  Require(kernels::MakeCudaBackend(backend, options));
  return backend;
}

// It lasts as long as the program.
inline cudaStream_t NewStream(int device) {
  int own = 0;
  cudaStream_t stream = nullptr;
  GRADCOORD_CHECK(cudaGetDevice(&own) == cudaSuccess && cudaSetDevice(device) == cudaSuccess);
  GRADCOORD_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
  GRADCOORD_CHECK(cudaSetDevice(own) == cudaSuccess);
  return stream;
}

class GpuFloats {
 public:
  explicit GpuFloats(const std::vector<float>& values, int device = 0, void* stream = nullptr) {
    const auto gpu = Gpu();
    Require(gpu->Allocate(device, values.size() * sizeof(float), memory_));
    view_ = {
        memory_.get(), std::ssize(values), DType::kFloat32, {DeviceType::kCuda, device}, stream};
    Require(gpu->CopyFromHost(values.data(), view_));
  }

  const TensorView& view() const { return view_; }

 private:
  std::shared_ptr<void> memory_;
  TensorView view_;
};

// Waits for the view's stream, and for no other.
inline std::vector<float> Download(const TensorView& view) {
  std::vector<float> values(view.size);
  Require(Gpu()->CopyToHost(view, values.data()));
  return values;
}

}  // namespace gradcoord::test
