#include "gradcoord/kernels/backends.h"

#include <algorithm>

namespace gradcoord::kernels {

Backends::Backends(int threads)
    : Backend(std::nullopt), cpu_(MakeCpuBackend({.threads = threads})) {}

std::optional<Error> Backends::OpenGpu() { return gpu_ ? std::nullopt : MakeCudaBackend(gpu_); }

std::optional<Error> Backends::Read(std::span<const TensorView> tensors,
                                    std::span<TensorStats> stats, std::span<const int64_t> firsts) {
  if (std::any_of(tensors.begin(), tensors.end(), IsOnGpu)) {
    if (auto error = OpenGpu()) return error;
    if (auto error = gpu_->Read(tensors, stats, firsts)) return error;
  }
  return cpu_->Read(tensors, stats, firsts);
}

// The GPUs go first because only they can refuse, which then leaves everything unwritten.
std::optional<Error> Backends::Write(std::span<const AddTask> tasks, Factor factor) {
  const auto is_on_gpu = [](const AddTask& task) { return IsOnGpu(task.target); };
  if (std::any_of(tasks.begin(), tasks.end(), is_on_gpu)) {
    if (auto error = OpenGpu()) return error;
    if (auto error = gpu_->Write(tasks, factor)) return error;
  }
  return cpu_->Write(tasks, factor);
}

std::optional<Error> Backends::Sum(std::span<const TensorView> arrays, const uint8_t* valid,
                                   std::span<TermTotals> totals) {
  if (!IsOnGpu(arrays[0])) return cpu_->Sum(arrays, valid, totals);
  if (auto error = OpenGpu()) return error;
  return gpu_->Sum(arrays, valid, totals);
}

std::optional<Error> Backends::AddProjection(const TensorView& view, uint64_t first, double weight,
                                             sketch::Projection* total) {
  if (!IsOnGpu(view)) return cpu_->AddProjection(view, first, weight, total);
  if (auto error = OpenGpu()) return error;
  return gpu_->AddProjection(view, first, weight, total);
}

}  // namespace gradcoord::kernels
