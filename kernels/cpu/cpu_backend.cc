#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>
#include <vector>

#include "cpu/passes.h"
#include "cpu/thread_pool.h"
#include "cpu/work_list.h"
#include "gradcoord/core/exact_sum.h"
#include "gradcoord/core/float_mode.h"
#include "gradcoord/kernels/backends.h"
#include "src/positions.h"

namespace gradcoord::kernels {
namespace cpu {
namespace {

// The index of the element that starts `bytes` into the view, or the view's size.
int64_t IndexAt(const TensorView& view, size_t bytes) {
  return bytes >= view.bytes() ? view.size : bytes / ElementBytes(view.dtype);
}

// A GPU's tensor is no work here.
size_t BytesOnCpu(const TensorView& view) { return IsOnGpu(view) ? 0 : view.bytes(); }

void Clear(TensorStats& stats) {
  stats.maximum = 0;
  stats.squares.Clear();
  stats.checksum = 0;
}

// What the read pass finds in a run of elements, beside its squares.
struct Reading {
  double maximum;
  uint64_t checksum = 0;
};

// Maximum gives every NaN the same bits.
void Merge(TensorStats& stats, Reading reading) {
  stats.maximum = Maximum(stats.maximum, reading.maximum);
  stats.checksum += reading.checksum;
  if (std::isfinite(stats.maximum)) return;
  stats.squares.Clear();
  stats.checksum = 0;
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(InstructionSet passes, const CpuOptions& options)
      : Backend(DeviceType::kCpu),
        passes_(passes),
        work_(std::max(options.threads, 1), std::max<size_t>(options.bytes_per_thread, 1)),
        pool_(options.threads) {}

 private:
  std::optional<Error> Read(std::span<const TensorView> tensors, std::span<TensorStats> stats,
                            std::span<const int64_t> firsts) override {
    work_.Clear();
    for (const TensorView& tensor : tensors) work_.Add(BytesOnCpu(tensor));
    const int threads = work_.Cut();
    // A whole tensor's result is left to the thread that takes it, and so to that core's cache.
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (!work_.IsWhole(i) && !IsOnGpu(tensors[i])) Clear(stats[i]);
    }
    std::mutex merging;
    Share(threads, [&](size_t i, size_t begin_byte, size_t end_byte) {
      const TensorView& tensor = tensors[i];
      const int64_t begin = IndexAt(tensor, begin_byte);
      const TensorView part = Part(tensor, begin, IndexAt(tensor, end_byte));
      const auto read = [&](ExactSum& squares) -> Reading {
        const auto* data = static_cast<const std::byte*>(part.data);
        const int64_t first = FirstOf(firsts, i);
        if (first == kNoChecksum)
          return {passes_.read(part.dtype, data, part.size, squares, nullptr)};
        const uint64_t position = (static_cast<uint64_t>(first) + begin) * ElementBytes(part.dtype);
        Checksummer checksum(passes_.rows, data, part.bytes(), position);
        return {passes_.read(part.dtype, data, part.size, squares, &checksum), checksum.Finish()};
      };
      if (work_.IsWhole(i)) {
        Clear(stats[i]);
        Merge(stats[i], read(stats[i].squares));
        return;
      }
      ExactSum squares;
      const Reading reading = read(squares);
      const std::lock_guard lock(merging);
      stats[i].squares.Add(squares);
      Merge(stats[i], reading);
    });
    return std::nullopt;
  }

  std::optional<Error> Write(std::span<const AddTask> tasks, Factor factor) override {
    work_.Clear();
    for (const AddTask& task : tasks) work_.Add(BytesOnCpu(task.target));
    Share(work_.Cut(), [&](size_t i, size_t begin_byte, size_t end_byte) {
      const auto& [source, target, overwrite] = tasks[i];
      const int64_t begin = IndexAt(target, begin_byte);
      const int64_t end = IndexAt(target, end_byte);
      const int64_t zeros = std::clamp(source.size, begin, end);
      if (begin < zeros) {
        passes_.write({Part(source, begin, zeros), Part(target, begin, zeros), overwrite}, factor);
      }
      const TensorView padding = Part(target, zeros, end);
      if (zeros < end) std::memset(padding.data, 0, padding.bytes());
    });
    return std::nullopt;
  }

  std::optional<Error> Sum(std::span<const TensorView> arrays, const uint8_t* valid,
                           std::span<TermTotals> totals) override {
    for (size_t i = 0; i < arrays.size(); ++i) {
      const auto* data = static_cast<const std::byte*>(arrays[i].data);
      passes_.terms({arrays[i].dtype, data, valid, static_cast<size_t>(arrays[i].size)}, totals[i]);
    }
    return std::nullopt;
  }

  std::optional<Error> AddProjection(const TensorView& view, uint64_t first, double weight,
                                     sketch::Projection* total) override {
    work_.Clear();
    work_.Add(view.bytes());
    std::mutex merging;
    Share(work_.Cut(), [&](size_t, size_t begin_byte, size_t end_byte) {
      const int64_t begin = IndexAt(view, begin_byte);
      const sketch::Projection part =
          ProjectionOf(Part(view, begin, IndexAt(view, end_byte)), first + begin);
      const std::lock_guard lock(merging);
      AddWeighted(part, weight, *total);
    });
    return std::nullopt;
  }

  // A group that is not whole is filled up with zeros.
  sketch::Projection ProjectionOf(const TensorView& view, uint64_t first) const {
    sketch::Projection total;
    const size_t width = ElementBytes(view.dtype);
    const auto* data = static_cast<const std::byte*>(view.data);
    for (size_t left = view.size, count = 0; left > 0;
         left -= count, first += count, data += count * width) {
      const size_t offset = first % kSignGroup;
      if (offset == 0 && left >= kSignGroup) {
        count = left - left % kSignGroup;
        passes_.project(view.dtype, data, count / kSignGroup, first, total);
      } else {
        count = std::min(left, kSignGroup - offset);
        std::byte padded[kSignGroup * sizeof(double)] = {};
        std::memcpy(padded + offset * width, data, count * width);
        passes_.project(view.dtype, padded, 1, first - offset, total);
      }
    }
    return total;
  }

  template <typename Visit>
  void Share(int threads, const Visit& visit) {
    if (threads == 1) return work_.Drain(0, visit);
    // With two captures, a std::function does not allocate.
    pool_.Run(threads - 1, [this, &visit](int lane) {
      const DefaultFloatMode mode;
      work_.Drain(lane, visit);
    });
  }

  const InstructionSet passes_;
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

}  // namespace gradcoord::kernels
