#pragma once

#include <memory>
#include <optional>
#include <span>

#include "gradcoord/kernels/backend.h"
#include "gradcoord/kernels/cuda_backend.h"

namespace gradcoord::kernels {

// The instruction sets that this build can use on this machine, fastest first. The last is always
// "portable", which is plain C++. NEON has been checked only under emulation.
std::vector<std::string> CpuInstructionSets();

// Choices that change the CPU back end's speed and never its results.
struct CpuOptions {
  int threads = 1;                            // At most this many, the caller's included.
  std::string instruction_set;                // One of CpuInstructionSets; empty for the fastest.
  size_t bytes_per_thread = size_t{1} << 19;  // Less work than this is not worth waking a thread.
};

// Null if the instruction set is not one of CpuInstructionSets.
std::unique_ptr<Backend> MakeCpuBackend(const CpuOptions& options);

// Hands each tensor to the back end of its device, so that one call may mix the CPU and GPUs. CUDA
// is not touched until a tensor is on a GPU. Its owner makes one call at a time.
class Backends final : public Backend {
 public:
  // `threads` is the CPU back end's.
  explicit Backends(int threads);

  // Says why no GPU can be used. Once it has said nothing, gpu() may be called.
  [[nodiscard]] std::optional<Error> OpenGpu();
  CudaBackend& gpu() { return *gpu_; }

 private:
  std::optional<Error> Read(std::span<const TensorView> tensors, std::span<TensorStats> stats,
                            std::span<const int64_t> firsts) override;
  std::optional<Error> Write(std::span<const AddTask> tasks, Factor factor) override;
  std::optional<Error> Sum(std::span<const TensorView> arrays, const uint8_t* valid,
                           std::span<TermTotals> totals) override;
  std::optional<Error> AddProjection(const TensorView& view, uint64_t first, double weight,
                                     sketch::Projection* total) override;

  std::unique_ptr<Backend> cpu_;
  std::unique_ptr<CudaBackend> gpu_;
};

}  // namespace gradcoord::kernels
