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

// As in python/src/torch_tensors.cc.
struct ExchangeTable {
  uint32_t version[2];
  void* others[4];
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);
};

// A table like torch's, which says that its tensors are on the first GPU. That GPU can then reach
// all of the host's memory.
nb::capsule OnGpu(const nb::capsule& torchs) {
  static ExchangeTable own;
  static ExchangeTable real;
  own = real = *static_cast<const ExchangeTable*>(torchs.data());
  own.describe = [](void* object, nb::dlpack::dltensor* tensor) {
    const int code = real.describe(object, tensor);
    tensor->device = {nb::device::cuda::value, 0};
    return code;
  };
  gradcoord::emulation::ShareHostMemory();
  return {&own, "dlpack_exchange_api"};
}

template <auto kFunction, typename... Arguments>
auto OnStream(uintptr_t stream, Arguments... arguments) {
  return kFunction(std::bit_cast<cudaStream_t>(stream), arguments...);
}

}  // namespace

NB_MODULE(emulation, module) {
  module.def("empty_like", EmptyLike);
  module.def("upload", Upload);
  module.def("download", Download);
  module.def("address", [](const Array& array) { return std::bit_cast<uintptr_t>(array.data()); });
  module.def("new_stream", NewStream);
  namespace emulation = gradcoord::emulation;
  module.def("on_gpu", OnGpu);
  module.def("run_behind_host", OnStream<emulation::RunBehindHost>);
  module.def("set_held", OnStream<emulation::SetHeld, bool>);
  module.def("is_idle", OnStream<emulation::IsIdle>);
  module.def("take_waits", [] { return emulation::TakeCounts().waits; });
  module.def("fail_next_call", [] { gradcoord::emulation::FailAfter(0, cudaErrorInvalidValue); });
}
