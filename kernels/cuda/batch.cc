#include "cuda/batch.h"

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "cuda/runtime.h"

namespace gradcoord::kernels::cuda {
namespace {

using Item = Batch::Item;

auto PlaceOf(const Item& item) {
  return std::tuple(item.device, reinterpret_cast<uintptr_t>(item.stream),
                    reinterpret_cast<uintptr_t>(item.source_stream));
}

bool GoesBefore(const Item& a, const Item& b) {
  const auto key = [](const Item& item) {
    return std::tuple(PlaceOf(item), reinterpret_cast<uintptr_t>(item.kernel.function));
  };
  return key(a) < key(b);
}

// Calls visit(items) for each run of items that share a place, with its device current.
template <typename Visit>
std::optional<Error> ForEachPlace(std::span<const Item> items, const Visit& visit) {
  for (auto first = items.begin(); first != items.end();) {
    const auto last = std::find_if(
        first, items.end(), [&](const Item& item) { return PlaceOf(item) != PlaceOf(*first); });
    GRADCOORD_TRY(OnDevice(first->device, [&] { return visit(std::span(first, last)); }));
    first = last;
  }
  return std::nullopt;
}

std::optional<Error> CheckStreams(std::span<const Item> items) {
  const Item& item = items[0];
  GRADCOORD_TRY(CheckNotCapturing(item.device, static_cast<cudaStream_t>(item.stream)));
  if (item.source_stream == item.stream) return std::nullopt;
  return CheckNotCapturing(item.device, static_cast<cudaStream_t>(item.source_stream));
}

// A slot holds the tasks and then their records.
void WriteTable(std::span<const Item> items, const Workspace::Slot& slot) {
  auto* tasks = reinterpret_cast<Task*>(slot.host);
  std::byte* record = slot.device + items.size() * sizeof(Task);
  for (size_t i = 0; i < items.size(); ++i) {
    const Item& item = items[i];
    Task task = item.task;
    const bool follows = i > 0 && items[i - 1].kernel.function == item.kernel.function;
    task.first_tile = follows ? tasks[i - 1].end_tile : 0;
    task.end_tile = task.first_tile + task.Tiles(item.kernel.tile_elements);
    if (item.record_words > 0) task.target = record;
    record += item.record_words * sizeof(Word);
    tasks[i] = task;
  }
}

}  // namespace

Batch::Batch(int devices, int max_blocks) : max_blocks_(max_blocks) {
  for (int device = 0; device < devices; ++device) workspaces_.emplace_back(device);
}

void Batch::Add(const Item& item) {
  if (item.task.extent > 0) items_.push_back(item);
}

std::optional<Error> Batch::Run(Factor factor, const Collect& collect) {
  if (!std::is_sorted(items_.begin(), items_.end(), GoesBefore)) {
    std::sort(items_.begin(), items_.end(), GoesBefore);
  }
  GRADCOORD_TRY(ForEachPlace(items_, CheckStreams));
  return ForEachPlace(
      items_, [&](std::span<const Item> items) { return RunTogether(items, factor, collect); });
}

std::optional<Error> Batch::RunTogether(std::span<const Item> items, Factor factor,
                                        const Collect& collect) {
  const int device = items[0].device;
  auto* const stream = static_cast<cudaStream_t>(items[0].stream);
  auto* const source_stream = static_cast<cudaStream_t>(items[0].source_stream);
  const size_t table_bytes = items.size() * sizeof(Task);
  size_t record_bytes = 0;
  for (const Item& item : items) record_bytes += item.record_words * sizeof(Word);
  Workspace::Slot slot;
  GRADCOORD_TRY(workspaces_[device].Take(table_bytes + record_bytes, slot));
  WriteTable(items, slot);

  const auto queue = [&]() -> std::optional<Error> {
    if (source_stream != stream) {
      GRADCOORD_CUDA(device, cudaEventRecord, slot.event, source_stream);
      GRADCOORD_CUDA(device, cudaStreamWaitEvent, stream, slot.event, 0);
    }
    GRADCOORD_CUDA(device, cudaMemcpyAsync, slot.device, slot.host, table_bytes,
                   cudaMemcpyHostToDevice, stream);
    if (record_bytes == 0) return LaunchAll(items, slot, factor);
    GRADCOORD_CUDA(device, cudaMemsetAsync, slot.device + table_bytes, 0, record_bytes, stream);
    GRADCOORD_TRY(LaunchAll(items, slot, factor));
    GRADCOORD_CUDA(device, cudaMemcpyAsync, slot.host + table_bytes, slot.device + table_bytes,
                   record_bytes, cudaMemcpyDeviceToHost, stream);
    return std::nullopt;
  };
  // Also after a failure, what was queued must keep its slot.
  std::optional<Error> error = queue();
  const cudaError_t recorded = cudaEventRecord(slot.event, stream);
  if (error) return error;
  GRADCOORD_TRY(Check(recorded, "cudaEventRecord", device));
  if (source_stream != stream) {
    GRADCOORD_CUDA(device, cudaStreamWaitEvent, source_stream, slot.event, 0);
  }
  if (record_bytes == 0) return std::nullopt;
  GRADCOORD_CUDA(device, cudaEventSynchronize, slot.event);
  const auto* record = reinterpret_cast<const Word*>(slot.host + table_bytes);
  for (const Item& item : items) {
    collect(item.index, record);
    record += item.record_words;
  }
  return std::nullopt;
}

std::optional<Error> Batch::LaunchAll(std::span<const Item> items, const Workspace::Slot& slot,
                                      Factor factor) {
  const int device = items[0].device;
  for (size_t first = 0, end = 0; first < items.size(); first = end) {
    const auto function = items[first].kernel.function;
    while (end < items.size() && items[end].kernel.function == function) ++end;
    const Launch launch{reinterpret_cast<const Task*>(slot.device) + first,
                        static_cast<int64_t>(end - first),
                        reinterpret_cast<const Task*>(slot.host)[end - 1].end_tile, factor};
    GRADCOORD_TRY(Queue(items[first].kernel, launch, launch.tiles, max_blocks_, device,
                        static_cast<cudaStream_t>(items[0].stream)));
  }
  return std::nullopt;
}

}  // namespace gradcoord::kernels::cuda
