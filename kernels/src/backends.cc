#include "gradcoord/kernels/backends.h"

#include <algorithm>
#include <vector>

#include "cpu/float_mode.h"
#include "src/arguments.h"

namespace gradcoord::kernels {
namespace {

bool IsOnGpu(const TensorView& view) { return view.device.type == DeviceType::kCuda; }
bool IsOnGpu(const ScaleTask& task) { return IsOnGpu(task.source); }
bool IsOnGpu(const AddTask& task) { return IsOnGpu(task.source); }

template <typename Item>
bool AnyIsOnGpu(std::span<const Item> items) {
  return std::any_of(items.begin(), items.end(), [](const Item& item) { return IsOnGpu(item); });
}

// Each side's list has empty items in the places of the other's, so that a message counts the
// tensors as the caller does.
template <typename Item>
struct Sides {
  void Split(std::span<const Item> items, const Item& empty_on_gpu) {
    cpu.clear();
    gpu.clear();
    for (const Item& item : items) {
      cpu.push_back(IsOnGpu(item) ? Item{} : item);
      gpu.push_back(IsOnGpu(item) ? item : empty_on_gpu);
    }
  }

  std::vector<Item> cpu;
  std::vector<Item> gpu;
};

constexpr TensorView kEmptyOnGpu{.device = {DeviceType::kCuda}};

}  // namespace

// Kept between calls, so that they do not allocate.
struct Backends::Lists {
  Sides<TensorView> tensors;
  Sides<ScaleTask> scales;
  Sides<AddTask> additions;
  std::vector<TensorStats> cpu_stats;
  Extents extents;
};

Backends::Backends(int threads)
    : cpu_(MakeCpuBackend(threads)), lists_(std::make_unique<Lists>()) {}

Backends::~Backends() = default;

std::optional<Error> Backends::OpenGpu() { return gpu_ ? std::nullopt : MakeCudaBackend(gpu_); }

std::optional<Error> Backends::Measure(std::span<const TensorView> tensors,
                                       std::span<TensorStats> stats) {
  if (!AnyIsOnGpu(tensors)) return cpu_->Measure(tensors, stats);
  if (auto error = OpenGpu()) return error;
  lists_->tensors.Split(tensors, kEmptyOnGpu);
  lists_->cpu_stats.resize(tensors.size());
  if (auto error = cpu_->Measure(lists_->tensors.cpu, lists_->cpu_stats)) return error;
  if (auto error = gpu_->Measure(lists_->tensors.gpu, stats)) return error;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!IsOnGpu(tensors[i])) stats[i] = lists_->cpu_stats[i];
  }
  return std::nullopt;
}

// In both writing passes, the CPU's tasks are checked before the GPUs' are queued and run after, so
// a refusal on either side has written nothing.
std::optional<Error> Backends::Scale(std::span<const ScaleTask> tasks, Factor factor) {
  if (!AnyIsOnGpu(tasks)) return cpu_->Scale(tasks, factor);
  const cpu::DefaultFloatMode mode;
  if (auto error = OpenGpu()) return error;
  lists_->scales.Split(tasks, {kEmptyOnGpu, kEmptyOnGpu});
  if (auto error = CheckScale(DeviceType::kCpu, lists_->scales.cpu, factor)) return error;
  if (auto error = gpu_->Scale(lists_->scales.gpu, factor)) return error;
  return cpu_->Scale(lists_->scales.cpu, factor);
}

std::optional<Error> Backends::Add(std::span<const AddTask> tasks) {
  if (!AnyIsOnGpu(tasks)) return cpu_->Add(tasks);
  if (auto error = OpenGpu()) return error;
  lists_->additions.Split(tasks, {kEmptyOnGpu, kEmptyOnGpu});
  if (auto error = CheckAdd(DeviceType::kCpu, lists_->additions.cpu, lists_->extents)) return error;
  if (auto error = gpu_->Add(lists_->additions.gpu)) return error;
  return cpu_->Add(lists_->additions.cpu);
}

std::optional<Error> Backends::SumTerms(const TermsView& terms, TermStats& stats) {
  if (!IsOnGpu(terms.values)) return cpu_->SumTerms(terms, stats);
  if (auto error = OpenGpu()) return error;
  return gpu_->SumTerms(terms, stats);
}

}  // namespace gradcoord::kernels
