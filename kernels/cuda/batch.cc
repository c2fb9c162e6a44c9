#include "cuda/batch.h"

#include <algorithm>

#include "cuda/runtime.h"

namespace gradcoord::kernels::cuda {
namespace {

// Calls visit(items) for each run of items that share a place, with its device current.
template <typename Visit>
std::optional<Error> ForEachPlace(std::span<const Item> items, const Visit& visit) {
  for (auto first = items.begin(); first != items.end();) {
    const auto last = std::find_if(first, items.end(),
                                   [&](const Item& item) { return !SharePlace(item, *first); });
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

}  // namespace

Batch::Batch(int devices, int max_blocks) : max_blocks_(max_blocks) {
  for (int device = 0; device < devices; ++device) workspaces_.emplace_back(device);
}

void Batch::Add(const Item& item) {
  if (item.task.extent > 0) items_.push_back(item);
}

std::optional<Error> Batch::Run(Factor factor, const Collect& collect) {
  SortItems(items_);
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
  const size_t record_bytes = RecordBytes(items);
  Workspace::Slot slot;
  GRADCOORD_TRY(workspaces_[device].Take(table_bytes + record_bytes, slot));
  // A slot holds the tasks and then their records.
  WriteTable(items, reinterpret_cast<Task*>(slot.host), reinterpret_cast<const Task*>(slot.device),
             slot.device + table_bytes, launches_);

  const auto queue = [&]() -> std::optional<Error> {
    if (source_stream != stream) {
      GRADCOORD_CUDA(device, cudaEventRecord, slot.event, source_stream);
      GRADCOORD_CUDA(device, cudaStreamWaitEvent, stream, slot.event, 0);
    }
    GRADCOORD_CUDA(device, cudaMemcpyAsync, slot.device, slot.host, table_bytes,
                   cudaMemcpyHostToDevice, stream);
    if (record_bytes == 0) return LaunchAll(device, stream, factor);
    GRADCOORD_CUDA(device, cudaMemsetAsync, slot.device + table_bytes, 0, record_bytes, stream);
    GRADCOORD_TRY(LaunchAll(device, stream, factor));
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

std::optional<Error> Batch::LaunchAll(int device, cudaStream_t stream, Factor factor) {
  for (auto [kernel, launch] : launches_) {
    launch.factor = factor;
    GRADCOORD_TRY(Queue(kernel, launch, launch.tiles, max_blocks_, device, stream));
  }
  return std::nullopt;
}

}  // namespace gradcoord::kernels::cuda
