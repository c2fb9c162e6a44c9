#pragma once

#include <memory>
#include <optional>
#include <span>

#include "gradcoord/kernels/backend.h"
#include "gradcoord/kernels/cuda_backend.h"

namespace gradcoord::kernels {

// Hands each tensor to the back end of its device, so that one call may mix the CPU and GPUs. CUDA
// is not touched until a tensor is on a GPU.
class Backends final : public Backend {
 public:
  // `threads` is the CPU back end's.
  explicit Backends(int threads);
  ~Backends() override;

  std::optional<Error> Measure(std::span<const TensorView> tensors,
                               std::span<TensorStats> stats) override;
  std::optional<Error> Scale(std::span<const ScaleTask> tasks, Factor factor) override;
  std::optional<Error> Add(std::span<const AddTask> tasks) override;
  std::optional<Error> SumTerms(const TermsView& terms, TermStats& stats) override;

  // Says why no GPU can be used. Once it has said nothing, gpu() may be called.
  [[nodiscard]] std::optional<Error> OpenGpu();
  CudaBackend& gpu() { return *gpu_; }

 private:
  struct Lists;

  std::unique_ptr<Backend> cpu_;
  std::unique_ptr<CudaBackend> gpu_;
  std::unique_ptr<Lists> lists_;
};

}  // namespace gradcoord::kernels
