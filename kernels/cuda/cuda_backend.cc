#include "gradcoord/kernels/cuda_backend.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>
#include <vector>

#include "cpu/float_mode.h"
#include "cuda/batch.h"
#include "cuda/runtime.h"
#include "gradcoord/core/text.h"
#include "src/arguments.h"

namespace gradcoord::kernels {
namespace cuda {
namespace {

cudaStream_t StreamOf(const TensorView& view) { return static_cast<cudaStream_t>(view.stream); }

// At an address that is no multiple of an element's size, no vector is ever aligned.
int Lead(const TensorView& view) {
  const size_t offset = reinterpret_cast<uintptr_t>(view.data) % kVectorBytes;
  const size_t width = ElementBytes(view.dtype);
  return offset % width == 0 ? static_cast<int>(offset / width) : 0;
}

Batch::Item Summing(Kernel kernel, const SumShape& shape, const TensorView& view, size_t index) {
  return {.kernel = kernel,
          .task = {.source = static_cast<const std::byte*>(view.data),
                   .size = view.size,
                   .extent = view.size,
                   .lead = Lead(view)},
          .device = view.device.index,
          .stream = view.stream,
          .source_stream = view.stream,
          .record_words = static_cast<size_t>(kFirstDigitWord + shape.Digits()),
          .index = index};
}

Batch::Item Writing(Kernel kernel, const TensorView& source, const TensorView& target) {
  return {.kernel = kernel,
          .task = {.source = static_cast<const std::byte*>(source.data),
                   .target = static_cast<std::byte*>(target.data),
                   .size = source.size,
                   .extent = target.size,
                   .lead = Lead(source.size > 0 ? source : target)},
          .device = target.device.index,
          .stream = target.stream,
          .source_stream = source.stream};
}

void AddDigits(const SumShape& shape, const Word* record, ExactSum& sum) {
  for (int i = 0; i < shape.Digits(); ++i) {
    const Int128 digit = static_cast<int64_t>(record[kFirstDigitWord + i]);
    // The lowest digits of float64's squares lie below any square, and so are always zero.
    if (digit == 0) continue;
    const int exponent = shape.Lowest() + i * SumShape::kDigitBits;
    const int excess = std::max(exponent - ExactSum::kHighestExponent, 0);
    sum.AddScaled(digit * (Int128{1} << excess), exponent - excess);
  }
}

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
      : devices_(devices), batch_(devices, options.max_blocks) {}

  std::optional<Error> Measure(std::span<const TensorView> tensors,
                               std::span<TensorStats> stats) override {
    const cpu::DefaultFloatMode mode;
    GRADCOORD_TRY(CheckMeasure(DeviceType::kCuda, tensors, stats));
    batch_.Clear();
    for (size_t i = 0; i < tensors.size(); ++i) {
      const TensorView& tensor = tensors[i];
      GRADCOORD_TRY(CheckExists(tensor.device));
      batch_.Add(Summing(ReadKernel(tensor.dtype), SquaresShape(tensor.dtype), tensor, i));
    }
    GRADCOORD_TRY(batch_.Run());
    for (TensorStats& tensor : stats) {
      tensor.maximum = 0;
      tensor.squares.Clear();
    }
    batch_.ForEachRecord([&](size_t i, const Word* record) {
      // Maximum gives every NaN the same bits.
      stats[i].maximum = Maximum(0, std::bit_cast<double>(record[kMaximumWord]));
      if (!std::isfinite(stats[i].maximum)) return;
      AddDigits(SquaresShape(tensors[i].dtype), record, stats[i].squares);
    });
    return std::nullopt;
  }

  std::optional<Error> Scale(std::span<const ScaleTask> tasks, Factor factor) override {
    const cpu::DefaultFloatMode mode;
    GRADCOORD_TRY(CheckScale(DeviceType::kCuda, tasks, factor));
    const bool is_zero = factor.mantissa == 0;
    batch_.Clear();
    for (size_t i = 0; i < tasks.size(); ++i) {
      auto [source, target] = tasks[i];
      GRADCOORD_TRY(CheckTogether(source, target, i));
      const bool unchanged = factor.is_one() && target.data == source.data;
      if (unchanged) {
        target.data = static_cast<std::byte*>(target.data) + source.bytes();
        target.size -= source.size;
      }
      if (unchanged || is_zero) source.size = 0;  // All that is left is padding.
      if (source.size == 0) source.dtype = target.dtype;
      batch_.Add(Writing(ScaleKernel(source.dtype, target.dtype), source, target));
    }
    return batch_.Run(is_zero ? Factor{} : factor);
  }

  std::optional<Error> Add(std::span<const AddTask> tasks) override {
    GRADCOORD_TRY(CheckAdd(DeviceType::kCuda, tasks, extents_));
    batch_.Clear();
    for (size_t i = 0; i < tasks.size(); ++i) {
      const auto& [source, target, overwrite] = tasks[i];
      GRADCOORD_TRY(CheckTogether(source, target, i));
      Batch::Item item = Writing(AddKernel(source.dtype, target.dtype), source, target);
      item.task.overwrite = overwrite;
      batch_.Add(item);
    }
    return batch_.Run();
  }

  std::optional<Error> SumTerms(const TermsView& terms, TermStats& stats) override {
    GRADCOORD_TRY(CheckTerms(DeviceType::kCuda, terms));
    const TensorView arrays[] = {terms.values, terms.normalizers.value_or(terms.values)};
    GRADCOORD_TRY(CheckOnePlace(arrays));
    if (terms.valid && terms.valid->device != terms.values.device) {
      return Error{ErrorKind::kArgument,
                   "the validity mask is on " + DeviceName(terms.valid->device) +
                       ", and the values on " + DeviceName(terms.values.device)};
    }
    batch_.Clear();
    for (size_t i = 0; i < (terms.normalizers ? 2 : 1); ++i) {
      const DType dtype = arrays[i].dtype;
      Batch::Item item = Summing(TermsKernel(dtype), TermsShape(dtype), arrays[i], i);
      if (terms.valid) item.task.valid = terms.valid->data;
      batch_.Add(item);
    }
    GRADCOORD_TRY(batch_.Run());
    stats = {};
    batch_.ForEachRecord([&](size_t i, const Word* record) {
      AddDigits(TermsShape(arrays[i].dtype), record,
                i == 0 ? stats.values.finite : stats.normalizers);
      if (i == 0) {
        stats.values.nonfinite = NonfiniteSum(record[kFlagsWord]);
        stats.count = static_cast<int64_t>(record[kCountWord]);
      } else {
        stats.bad_normalizer = record[kFlagsWord] != 0;
      }
    });
    if (!terms.normalizers) stats.normalizers.AddScaled(stats.count, 0);
    return std::nullopt;
  }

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

  std::optional<Error> CopyToHost(const TensorView& view, void* host) override {
    return Copy(host, view.data, view, cudaMemcpyDeviceToHost);
  }

  std::optional<Error> CopyFromHost(const void* host, const TensorView& view) override {
    return Copy(view.data, host, view, cudaMemcpyHostToDevice);
  }

  std::optional<Error> Gather(std::span<const TensorView> views, void* host) override {
    size_t bytes = 0;
    for (const TensorView& view : views) bytes += view.bytes();
    if (bytes == 0) return std::nullopt;
    GRADCOORD_TRY(CheckOnePlace(views));
    const int device = views[0].device.index;
    auto* const stream = StreamOf(views[0]);
    Workspace::Slot slot;
    const auto queue = [&]() -> std::optional<Error> {
      std::byte* next = slot.device;
      for (const TensorView& view : views) {
        GRADCOORD_CUDA(device, cudaMemcpyAsync, next, view.data, view.bytes(),
                       cudaMemcpyDeviceToDevice, stream);
        next += view.bytes();
      }
      GRADCOORD_CUDA(device, cudaMemcpyAsync, slot.host, slot.device, bytes, cudaMemcpyDeviceToHost,
                     stream);
      return std::nullopt;
    };
    return OnDevice(device, [&]() -> std::optional<Error> {
      GRADCOORD_TRY(CheckNotCapturing(device, stream));
      GRADCOORD_TRY(batch_.workspace(device).Take(bytes, slot));
      std::optional<Error> error = queue();
      GRADCOORD_CUDA(device, cudaStreamSynchronize, stream);  // Frees the slot, come what may.
      if (!error) std::memcpy(host, slot.host, bytes);
      return error;
    });
  }

 private:
  std::optional<Error> CheckExists(Device device) const {
    if (device.index >= 0 && device.index < devices_) return std::nullopt;
    return Error{ErrorKind::kArgument, "cannot use a GPU: there is no " + DeviceName(device) +
                                           "; this process sees " + FormatCount(devices_, "card")};
  }

  std::optional<Error> CheckTogether(const TensorView& source, const TensorView& target,
                                     size_t index) const {
    if (source.device == target.device) return CheckExists(target.device);
    return Error{ErrorKind::kArgument, "tensor " + std::to_string(index) + " is on " +
                                           DeviceName(source.device) + ", and its target on " +
                                           DeviceName(target.device)};
  }

  std::optional<Error> CheckOnePlace(std::span<const TensorView> views) const {
    for (const TensorView& view : views) {
      if (view.device == views[0].device && view.stream == views[0].stream) continue;
      return Error{ErrorKind::kArgument, "the arrays must share one device and one stream"};
    }
    return CheckExists(views[0].device);
  }

  std::optional<Error> Copy(void* to, const void* from, const TensorView& view,
                            cudaMemcpyKind kind) const {
    GRADCOORD_TRY(CheckExists(view.device));
    if (view.size == 0) return std::nullopt;
    const int device = view.device.index;
    return OnDevice(device, [&]() -> std::optional<Error> {
      GRADCOORD_TRY(CheckNotCapturing(device, StreamOf(view)));
      GRADCOORD_CUDA(device, cudaMemcpyAsync, to, from, view.bytes(), kind, StreamOf(view));
      GRADCOORD_CUDA(device, cudaStreamSynchronize, StreamOf(view));
      return std::nullopt;
    });
  }

  const int devices_;
  Batch batch_;
  Extents extents_;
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
