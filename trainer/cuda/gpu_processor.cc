#include <cuda_runtime.h>

#include <bit>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cublas_library.h"
#include "gradcoord/core/check.h"
#include "gradcoord/kernels/cuda_backend.h"
#include "model/processor.h"
#include "model_kernels.h"

namespace gradcoord::trainer {
namespace cuda {
namespace {

// All of its work is on the device's default stream, which is also cuBLAS's.
class Gpu final : public Processor<float> {
 public:
  Gpu(std::unique_ptr<kernels::CudaBackend> backend, const Cublas& cublas, int local_rank)
      : backend_(std::move(backend)), cublas_(cublas) {
    int cards = 1;
    Call("cudaGetDeviceCount", cudaGetDeviceCount, &cards);
    device_.index = local_rank % cards;
    Call("cudaSetDevice", cudaSetDevice, device_.index);
    Call("cublasCreate", cublas_.create, &handle_);
    // Plain float32, even if the environment asks for TF32.
    Call("cublasSetMathMode", cublas_.set_math_mode, handle_, CUBLAS_PEDANTIC_MATH);
  }

  // A failure here has nobody to go to.
  ~Gpu() override {
    if (handle_ != nullptr) cublas_.destroy(handle_);
  }

  Place place() const override { return {device_}; }
  absl::Status status() const override { return status_; }

  Buffer<float> Allocate(size_t count) override { return Zeros<float>(count); }

  absl::StatusOr<std::span<const float>> Read(std::span<const float> elements) override {
    read_.resize(elements.size());
    Copy(elements, read_.data(), cudaMemcpyDeviceToHost);
    Call("cudaStreamSynchronize", cudaStreamSynchronize, nullptr);
    if (!status_.ok()) return status_;
    return std::span<const float>(read_);
  }

  void Write(std::span<const float> host, std::span<float> elements) override {
    GRADCOORD_CHECK(host.size() == elements.size() || !status_.ok());
    Copy(host, elements.data(), cudaMemcpyHostToDevice);
  }

  void Zero(std::span<float> elements) override {
    Call("cudaMemsetAsync", cudaMemsetAsync, elements.data(), 0, elements.size_bytes(), nullptr);
  }

  // cuBLAS is column-major, and so sees each matrix transposed. It is asked for out^T = b^T a^T.
  void AddProduct(In a, In b, Out out) override {
    const auto operation = [](In matrix) { return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const float one = 1;
    Call("cublasSgemm", cublas_.sgemm, handle_, operation(b), operation(a), out.columns, out.rows,
         InnerSize(a, b, out), &one, b.data, b.columns, a.data, a.columns, &one, out.data,
         out.columns);
  }

  void GatherRows(In table, std::span<const int> indices, Out out) override {
    Call("the GatherRows kernel", cuda::GatherRows, WorkOn(table, out, table.columns, indices));
  }

  void ScatterAddRows(In pieces, std::span<const int> indices, Out table) override {
    Call("the ScatterAddRows kernel", cuda::ScatterAddRows,
         WorkOn(pieces, table, table.columns, indices));
  }

  void Tanh(Out values) override { Call("the Tanh kernel", cuda::Tanh, WorkOn({}, values)); }

  void TanhBackward(In outputs, Out gradient) override {
    Call("the TanhBackward kernel", cuda::TanhBackward, WorkOn(outputs, gradient));
  }

  LossTotals CrossEntropy(const Head<float>& head, std::span<const int64_t> labels,
                          double smoothing, const HeadGradients<float>& gradients) override {
    const auto rows = static_cast<int>(labels.size());
    const auto width = static_cast<int>(head.width);
    const auto classes = static_cast<int>(head.bias.size());
    const In hidden{head.hidden.data(), rows, width};
    const In weight{head.weight.data(), classes, width};
    const Out logits{Room(logits_, labels.size() * classes), rows, classes};
    const std::vector<int> zeros(rows);
    GatherRows({head.bias.data(), 1, classes}, zeros, logits);
    AddProduct(hidden, weight.Transposed(), logits);

    const Scoring scoring = {.logits = logits.data,
                             .rows = rows,
                             .classes = classes,
                             .labels = Upload(labels, labels_),
                             .smoothing = smoothing,
                             .terms = Room(terms_, rows)};
    Call("the ScoreRows kernel", ScoreRows, scoring);
    const In at_logits = logits.Const();
    ScatterAddRows(at_logits, zeros, {gradients.bias.data(), 1, classes});
    AddProduct(at_logits.Transposed(), hidden, {gradients.weight.data(), classes, width});
    AddProduct(at_logits, weight, {gradients.hidden.data(), rows, width});

    const LossTerms terms = {{scoring.terms, rows, DType::kFloat64, device_}};
    kernels::TermStats stats;
    if (status_.ok()) Note(backend_->SumTerms(terms, stats));
    return {stats.values, stats.normalizers, stats.count};
  }

 private:
  // Calls a function of CUDA's or cuBLAS's, unless something has failed.
  template <typename Function, typename... Arguments>
  void Call(const char* name, Function function, Arguments... arguments) {
    if (!status_.ok()) return;
    if (const char* problem = Problem(function(arguments...))) {
      status_ = absl::InternalError(
          absl::StrCat(name, " failed on ", DeviceName(device_), ": ", problem));
    }
  }

  static const char* Problem(cudaError_t code) {
    return code == cudaSuccess ? nullptr : cudaGetErrorString(code);
  }
  const char* Problem(cublasStatus_t code) const {
    return code == CUBLAS_STATUS_SUCCESS ? nullptr : cublas_.status_string(code);
  }

  void Note(const std::optional<Error>& error) {
    if (error) status_ = absl::InternalError(error->message);
  }

  template <typename Element>
  Buffer<Element> Zeros(size_t count) {
    std::shared_ptr<void> memory;
    if (status_.ok()) Note(backend_->Allocate(device_.index, count * sizeof(Element), memory));
    if (!status_.ok()) return {};
    return {memory, {static_cast<Element*>(memory.get()), count}};
  }

  // Allocating waits for the stream, so no queued work still needs the memory that it replaces.
  template <typename Element>
  Element* Room(Buffer<Element>& buffer, size_t count) {
    if (buffer.elements.size() < count) buffer = Zeros<Element>(std::bit_ceil(count));
    return buffer.elements.data();
  }

  // The host's memory is not pinned, so a source there has been read by the time that this returns.
  // A target there is filled only once the stream has been waited for.
  template <typename Element>
  void Copy(std::span<const Element> from, Element* to, cudaMemcpyKind kind) {
    if (from.empty()) return;
    Call("cudaMemcpyAsync", cudaMemcpyAsync, to, from.data(), from.size_bytes(), kind, nullptr);
  }

  template <typename Element>
  const Element* Upload(std::span<const Element> host, Buffer<Element>& buffer) {
    Copy(host, Room(buffer, host.size()), cudaMemcpyHostToDevice);
    return buffer.elements.data();
  }

  Work WorkOn(In in, Out out, int columns = 0, std::span<const int> indices = {}) {
    const int count = std::ssize(indices);
    return {out.data, out.rows * out.columns, in.data, columns, Upload(indices, indices_), count};
  }

  std::unique_ptr<kernels::CudaBackend> backend_;
  Cublas cublas_;
  Device device_{DeviceType::kCuda};
  cublasHandle_t handle_ = nullptr;
  absl::Status status_;

  std::vector<float> read_;
  Buffer<int> indices_;
  Buffer<int64_t> labels_;
  Buffer<float> logits_;
  Buffer<double> terms_;
};

}  // namespace
}  // namespace cuda

absl::StatusOr<std::shared_ptr<Processor<float>>> MakeGpuProcessor(int local_rank) {
  GRADCOORD_CHECK(local_rank >= 0);
  std::unique_ptr<kernels::CudaBackend> backend;
  if (const std::optional<Error> error = kernels::MakeCudaBackend(backend)) {
    return absl::FailedPreconditionError(error->message);
  }
  const absl::StatusOr<cuda::Cublas> cublas = cuda::LoadCublas();
  if (!cublas.ok()) return cublas.status();
  std::shared_ptr<Processor<float>> gpu =
      std::make_shared<cuda::Gpu>(std::move(backend), *cublas, local_rank);
  if (const absl::Status status = gpu->status(); !status.ok()) {
    return absl::FailedPreconditionError(absl::StrCat("cannot use a GPU: ", status.message()));
  }
  return gpu;
}

}  // namespace gradcoord::trainer
