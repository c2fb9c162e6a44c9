#include "gradcoord/kernels/cuda_backend.h"

#include <limits>
#include <string>
#include <vector>

#include "cuda/batch.h"
#include "cuda/queue/step_slots.h"
#include "cuda/runtime.h"
#include "gradcoord/core/text.h"

namespace gradcoord::kernels {
namespace cuda {
namespace {

double NonfiniteSum(Word flags) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const bool plus = (flags & kSawPlusInfinity) != 0;
  const bool minus = (flags & kSawMinusInfinity) != 0;
  if ((flags & kSawNan) != 0 || (plus && minus)) return std::numeric_limits<double>::quiet_NaN();
  return plus ? kInfinity : minus ? -kInfinity : 0;
}

class Gpus final : public CudaBackend {
 public:
  Gpus(int devices, const CudaOptions& options)
      : devices_(devices),
        max_blocks_(options.max_blocks),
        batch_(devices, options.max_blocks),
        slots_(options.max_blocks),
        time_limits_(devices) {}

  std::optional<Error> Allocate(int device, size_t bytes, std::shared_ptr<void>& memory) override {
    GRADCOORD_TRY(CheckExists({DeviceType::kCuda, device}));
    return OnDevice(device, [&]() -> std::optional<Error> {
      void* data = nullptr;
      GRADCOORD_CUDA(device, cudaMalloc, &data, bytes);
      std::shared_ptr<void> owner(data, [device](void* freed) {
        OnDevice(device, [&] { return Check(cudaFree(freed), "cudaFree", device); });
      });
      // Waiting makes the zeros visible to every stream.
      GRADCOORD_CUDA(device, cudaMemsetAsync, data, 0, bytes, nullptr);
      GRADCOORD_CUDA(device, cudaStreamSynchronize, nullptr);
      memory = std::move(owner);
      return std::nullopt;
    });
  }

  std::optional<Error> Wait(Place place) override {
    return OnStream(place, [](int device, cudaStream_t stream) {
      // That handle names another stream in each thread.
      if (stream == cudaStreamPerThread)
        return Check(cudaDeviceSynchronize(), "cudaDeviceSynchronize", device);
      return Check(cudaStreamSynchronize(stream), "cudaStreamSynchronize", device);
    });
  }

  std::optional<Error> CopyToHost(const TensorView& view, void* host) override {
    return Copy(host, view.data, view, cudaMemcpyDeviceToHost);
  }

  std::optional<Error> CopyFromHost(const void* host, const TensorView& view) override {
    return Copy(view.data, host, view, cudaMemcpyHostToDevice);
  }

  std::optional<Error> HasTimeLimit(Device device, bool& has_limit) override {
    GRADCOORD_TRY(CheckExists(device));
    std::optional<bool>& known = time_limits_[device.index];
    if (!known) {
      int value = 0;
      GRADCOORD_CUDA(device.index, cudaDeviceGetAttribute, &value, cudaDevAttrKernelExecTimeout,
                     device.index);
      known = value != 0;
    }
    has_limit = *known;
    return std::nullopt;
  }

  std::optional<Error> QueueRead(const QueuedWork& work,
                                 std::shared_ptr<QueuedPasses>& passes) override {
    GRADCOORD_TRY(CheckExists(work.place.device));
    return OnDevice(work.place.device.index, [&] { return slots_.QueueRead(work, passes); });
  }

 private:
  std::optional<Error> Read(std::span<const TensorView> tensors, std::span<TensorStats> stats,
                            std::span<const int64_t> firsts) override {
    batch_.Clear();
    for (size_t i = 0; i < tensors.size(); ++i) {
      const TensorView& tensor = tensors[i];
      if (!IsOnGpu(tensor)) continue;
      GRADCOORD_TRY(CheckExists(tensor.device));
      batch_.Add(Reading(tensor, FirstOf(firsts, i), i));
      ReadRecord(tensor.dtype, nullptr, stats[i]);
    }
    return batch_.Run(
        {}, [&](size_t i, const Word* record) { ReadRecord(tensors[i].dtype, record, stats[i]); });
  }

  std::optional<Error> Write(std::span<const AddTask> tasks, Factor factor) override {
    batch_.Clear();
    for (const AddTask& task : tasks) {
      if (!IsOnGpu(task.target)) continue;
      GRADCOORD_TRY(CheckExists(task.target.device));
      batch_.Add(ItemOf(WriteKernel(task.source.dtype, task.target.dtype, factor), task));
    }
    return batch_.Run(factor);
  }

  std::optional<Error> Sum(std::span<const TensorView> arrays, const uint8_t* valid,
                           std::span<TermTotals> totals) override {
    GRADCOORD_TRY(CheckExists(arrays[0].device));
    if (arrays.back().stream != arrays[0].stream) {
      return Error{ErrorKind::kArgument, "the arrays must share one stream"};
    }
    batch_.Clear();
    for (size_t i = 0; i < arrays.size(); ++i) {
      const DType dtype = arrays[i].dtype;
      Item item = Summing(TermsKernel(dtype), TermsShape(dtype), arrays[i], i);
      item.task.valid = valid;
      batch_.Add(item);
    }
    return batch_.Run({}, [&](size_t i, const Word* record) {
      AddDigits(TermsShape(arrays[i].dtype), record, totals[i].sum.finite);
      totals[i].sum.nonfinite = NonfiniteSum(record[kFlagsWord]);
      totals[i].count = static_cast<int64_t>(record[kCountWord]);
      totals[i].negative = (record[kFlagsWord] & kSawNegative) != 0;
    });
  }

  std::optional<Error> AddProjection(const TensorView& view, uint64_t first, double weight,
                                     sketch::Projection* total) override {
    ProjectLaunch launch{ItemOf({}, {view, view}).task, weight};
    launch.task.target = reinterpret_cast<std::byte*>(total);
    launch.task.position = first;
    const KernelOf<ProjectLaunch> kernel = ProjectKernel(view.dtype);
    return OnStream({view.device, view.stream}, [&](int device, cudaStream_t stream) {
      return Queue(kernel, launch, launch.task.Tiles(kernel.tile_elements), max_blocks_, device,
                   stream);
    });
  }

  // Calls body(device, stream) with the device current, unless the stream is capturing a graph.
  template <typename Body>
  std::optional<Error> OnStream(Place place, const Body& body) const {
    GRADCOORD_TRY(CheckExists(place.device));
    return OnDevice(place.device.index, [&]() -> std::optional<Error> {
      auto* const stream = static_cast<cudaStream_t>(place.stream);
      GRADCOORD_TRY(CheckNotCapturing(place.device.index, stream));
      return body(place.device.index, stream);
    });
  }

  std::optional<Error> CheckExists(Device device) const {
    if (device.index >= 0 && device.index < devices_) return std::nullopt;
    return Error{ErrorKind::kArgument, "cannot use a GPU: there is no " + DeviceName(device) +
                                           "; this process sees " + FormatCount(devices_, "card")};
  }

  std::optional<Error> Copy(void* to, const void* from, const TensorView& view,
                            cudaMemcpyKind kind) const {
    if (view.size == 0) return CheckExists(view.device);
    return OnStream({view.device, view.stream},
                    [&](int device, cudaStream_t stream) -> std::optional<Error> {
                      GRADCOORD_CUDA(device, cudaMemcpyAsync, to, from, view.bytes(), kind, stream);
                      GRADCOORD_CUDA(device, cudaStreamSynchronize, stream);
                      return std::nullopt;
                    });
  }

  const int devices_;
  const int max_blocks_;
  Batch batch_;
  StepSlots slots_;
  std::vector<std::optional<bool>> time_limits_;  // By device. The driver is slow to say.
};

}  // namespace
}  // namespace cuda

std::optional<Error> MakeCudaBackend(std::unique_ptr<CudaBackend>& backend,
                                     const CudaOptions& options) {
  int devices = 0;
  const cudaError_t code = cudaGetDeviceCount(&devices);
  if (code == cudaSuccess && devices > 0) {
    backend = std::make_unique<cuda::Gpus>(devices, options);
    return std::nullopt;
  }
  std::string why = cudaGetErrorString(code);
  if (code == cudaErrorInsufficientDriver) {
    why = "this machine has no NVIDIA driver, or one too old for CUDA " +
          std::to_string(CUDART_VERSION / 1000) + ". Install one, or keep the tensors on the CPU";
  } else if (code == cudaErrorNoDevice || code == cudaSuccess) {
    why = "the NVIDIA driver shows this process no card. Check CUDA_VISIBLE_DEVICES";
  }
  return Error{ErrorKind::kArgument, "cannot use a GPU: " + why};
}

}  // namespace gradcoord::kernels
