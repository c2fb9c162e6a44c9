#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>
#include <vector>

#include "cpu/float_mode.h"
#include "cpu/passes.h"
#include "cpu/thread_pool.h"
#include "cpu/work_list.h"
#include "gradcoord/core/float_sum.h"
#include "gradcoord/kernels/backend.h"
#include "gradcoord/kernels/cpu_options.h"
#include "src/arguments.h"

namespace gradcoord::kernels {
namespace cpu {
namespace {

std::byte* ElementAt(const TensorView& view, size_t index) {
  return static_cast<std::byte*>(view.data) + index * ElementBytes(view.dtype);
}

// The index of the element that starts `bytes` into the view, or the view's size.
size_t IndexAt(const TensorView& view, size_t bytes) {
  return bytes >= view.bytes() ? view.size : bytes / ElementBytes(view.dtype);
}

// The part of the target that changes: all of it, or only its padding.
TensorView Written(const ScaleTask& task, bool factor_is_one) {
  TensorView written = task.target;
  if (factor_is_one && task.target.data == task.source.data) {
    written.data = ElementAt(task.target, task.source.size);
    written.size -= task.source.size;
  }
  return written;
}

void Clear(TensorStats& stats) {
  stats.maximum = 0;
  stats.squares.Clear();
}

// Maximum gives every NaN the same bits.
void RaiseMaximum(TensorStats& stats, double maximum) {
  stats.maximum = Maximum(stats.maximum, maximum);
  if (!std::isfinite(stats.maximum)) stats.squares.Clear();
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(InstructionSet passes, const CpuOptions& options)
      : passes_(passes),
        threads_(std::max(options.threads, 1)),
        bytes_per_thread_(std::max<size_t>(options.bytes_per_thread, 1)),
        pool_(threads_) {}

  std::optional<Error> Measure(std::span<const TensorView> tensors,
                               std::span<TensorStats> stats) override {
    const DefaultFloatMode mode;
    if (auto error = CheckMeasure(DeviceType::kCpu, tensors, stats)) return error;
    work_.Clear();
    for (const TensorView& tensor : tensors) work_.Add(tensor.bytes());
    const int threads = work_.Cut(threads_, bytes_per_thread_);
    // A whole tensor's result is left to the thread that takes it, and so to that core's cache.
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (!work_.IsWhole(i)) Clear(stats[i]);
    }
    std::mutex merging;
    Share(threads, [&](size_t i, size_t begin_byte, size_t end_byte) {
      const TensorView& tensor = tensors[i];
      const size_t begin = IndexAt(tensor, begin_byte);
      const size_t count = IndexAt(tensor, end_byte) - begin;
      const std::byte* data = ElementAt(tensor, begin);
      if (work_.IsWhole(i)) {
        Clear(stats[i]);
        RaiseMaximum(stats[i], passes_.read(tensor.dtype, data, count, stats[i].squares));
        return;
      }
      ExactSum squares;
      const double maximum = passes_.read(tensor.dtype, data, count, squares);
      const std::lock_guard lock(merging);
      stats[i].squares.Add(squares);
      RaiseMaximum(stats[i], maximum);
    });
    return std::nullopt;
  }

  std::optional<Error> Scale(std::span<const ScaleTask> tasks, Factor factor) override {
    const DefaultFloatMode mode;
    if (auto error = CheckScale(DeviceType::kCpu, tasks, factor)) return error;
    const bool is_one = factor.is_one();
    work_.Clear();
    for (const ScaleTask& task : tasks) work_.Add(Written(task, is_one).bytes());
    Share(work_.Cut(threads_, bytes_per_thread_),
          [&](size_t i, size_t begin_byte, size_t end_byte) {
            const auto& [source, target] = tasks[i];
            const TensorView written = Written(tasks[i], is_one);
            const size_t skipped = target.size - written.size;
            const size_t begin = skipped + IndexAt(written, begin_byte);
            const size_t end = skipped + IndexAt(written, end_byte);
            const size_t zeros =
                factor.mantissa == 0 ? begin : std::clamp<size_t>(source.size, begin, end);
            if (begin < zeros) {
              passes_.write({source.dtype, target.dtype, ElementAt(source, begin),
                             ElementAt(target, begin), zeros - begin},
                            factor);
            }
            if (zeros < end) {
              std::memset(ElementAt(target, zeros), 0, (end - zeros) * ElementBytes(target.dtype));
            }
          });
    return std::nullopt;
  }

  std::optional<Error> Add(std::span<const AddTask> tasks) override {
    const DefaultFloatMode mode;
    if (auto error = CheckAdd(DeviceType::kCpu, tasks, extents_)) return error;
    work_.Clear();
    for (const AddTask& task : tasks) work_.Add(task.target.bytes());
    Share(work_.Cut(threads_, bytes_per_thread_),
          [&](size_t i, size_t begin_byte, size_t end_byte) {
            const auto& [source, target, overwrite] = tasks[i];
            const size_t begin = IndexAt(target, begin_byte);
            passes_.add({source.dtype, target.dtype, ElementAt(source, begin),
                         ElementAt(target, begin), IndexAt(target, end_byte) - begin},
                        overwrite);
          });
    return std::nullopt;
  }

  std::optional<Error> SumTerms(const TermsView& terms, TermStats& stats) override {
    const DefaultFloatMode mode;
    if (auto error = CheckTerms(DeviceType::kCpu, terms)) return error;
    const auto sum = [&](const TensorView& view) {
      TermTotals totals;
      passes_.terms({view.dtype, ElementAt(view, 0), terms.valid ? terms.valid->data : nullptr,
                     static_cast<size_t>(view.size)},
                    totals);
      return totals;
    };
    const TermTotals values = sum(terms.values);
    stats.values = values.sum;
    stats.count = values.count;
    if (terms.normalizers) {
      const TermTotals normalizers = sum(*terms.normalizers);
      stats.normalizers = normalizers.sum.finite;
      stats.bad_normalizer = normalizers.negative || !std::isfinite(normalizers.sum.nonfinite);
    } else {
      stats.normalizers.Clear();
      stats.normalizers.AddScaled(values.count, 0);
      stats.bad_normalizer = false;
    }
    return std::nullopt;
  }

 private:
  template <typename Visit>
  void Share(int threads, const Visit& visit) {
    pool_.Run(threads - 1, [&] {
      const DefaultFloatMode mode;
      work_.Drain(visit);
    });
  }

  const InstructionSet passes_;
  const int threads_;
  const size_t bytes_per_thread_;
  Extents extents_;
  WorkList work_;
  ThreadPool pool_;
};

}  // namespace
}  // namespace cpu

std::vector<std::string> CpuInstructionSets() {
  std::vector<std::string> names;
  for (const cpu::InstructionSet& set : cpu::InstructionSets()) names.emplace_back(set.name);
  return names;
}

std::unique_ptr<Backend> MakeCpuBackend(const CpuOptions& options) {
  for (const cpu::InstructionSet& set : cpu::InstructionSets()) {
    if (options.instruction_set.empty() || options.instruction_set == set.name) {
      return std::make_unique<cpu::CpuBackend>(set, options);
    }
  }
  return nullptr;
}

std::unique_ptr<Backend> MakeCpuBackend(int threads) {
  return MakeCpuBackend(CpuOptions{.threads = threads});
}

}  // namespace gradcoord::kernels
