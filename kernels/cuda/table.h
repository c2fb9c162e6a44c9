#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "cuda/launch.h"
#include "gradcoord/kernels/backend.h"

// From tensors to a table of tasks and its launches, and from a task's record back to a result.
// None of it calls CUDA.
namespace gradcoord::kernels::cuda {

struct Item {
  Kernel kernel;
  Task task;  // Without its tiles, or a record's address.
  int device = 0;
  void* stream = nullptr;
  void* source_stream = nullptr;  // Ordered before and after the task, if it is another.
  size_t record_words = 0;
  size_t index = 0;  // The caller's own.
};

Item ItemOf(Kernel kernel, const AddTask& task);
// The table has the sum's record in the target's place.
Item Summing(Kernel kernel, const SumShape& shape, const TensorView& view, size_t index);
// `first` is as for Backend::Measure.
Item Reading(const TensorView& tensor, int64_t first, size_t index);

// Puts together the items of one device, stream and kernel.
void SortItems(std::vector<Item>& items);
bool SharePlace(const Item& a, const Item& b);

size_t RecordBytes(std::span<const Item> items);

struct KernelLaunch {
  Kernel kernel;
  Launch launch;
};

// Fills `table`, which will be copied to `on_device`, and sets one launch for each kernel. The
// items are sorted and not empty. Their records lie one after another from `records`, on the
// device.
void WriteTable(std::span<const Item> items, Task* table, const Task* on_device, std::byte* records,
                std::vector<KernelLaunch>& launches);

void AddDigits(const SumShape& shape, const Word* record, ExactSum& sum);
// Overwrites `stats` from the read pass's record, which is null for a tensor that is empty.
void ReadRecord(DType dtype, const Word* record, TensorStats& stats);

}  // namespace gradcoord::kernels::cuda
