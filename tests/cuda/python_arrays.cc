// A Python module that makes DLPack arrays in the emulated devices' memory.

#include <cuda_runtime.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <bit>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "emulation.h"

namespace nb = nanobind;

namespace {

using Array = nb::ndarray<nb::c_contig>;

void Check(cudaError_t code) {
  if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

nb::ndarray<nb::array_api> EmptyLike(const Array& model, int device) {
  void* data = nullptr;
  Check(cudaSetDevice(device));
  Check(cudaMalloc(&data, model.nbytes()));
  const nb::capsule owner(data, [](void* held) noexcept { cudaFree(held); });
  const std::vector<size_t> shape(model.shape_ptr(), model.shape_ptr() + model.ndim());
  return {data,  shape.size(), shape.data(), owner, nullptr, model.dtype(), nb::device::cuda::value,
          device};
}

// Only queued. It runs when something waits for its stream.
void Upload(const Array& to, const Array& from, uintptr_t stream) {
  Check(cudaSetDevice(to.device_id()));
  Check(cudaMemcpyAsync(to.data(), from.data(), from.nbytes(), cudaMemcpyHostToDevice,
                        std::bit_cast<cudaStream_t>(stream)));
}

void Download(const Array& to, const Array& from, uintptr_t handle) {
  auto* const stream = std::bit_cast<cudaStream_t>(handle);
  Check(cudaSetDevice(from.device_id()));
  Check(cudaMemcpyAsync(to.data(), from.data(), to.nbytes(), cudaMemcpyDeviceToHost, stream));
  Check(cudaStreamSynchronize(stream));
}

uintptr_t NewStream(int device) {
  cudaStream_t stream = nullptr;
  Check(cudaSetDevice(device));
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return std::bit_cast<uintptr_t>(stream);
}

}  // namespace

NB_MODULE(emulation, module) {
  module.def("empty_like", EmptyLike);
  module.def("upload", Upload);
  module.def("download", Download);
  module.def("address", [](const Array& array) { return std::bit_cast<uintptr_t>(array.data()); });
  module.def("new_stream", NewStream);
  module.def("fail_next_call", [] { gradcoord::emulation::FailAfter(0, cudaErrorInvalidValue); });
}
