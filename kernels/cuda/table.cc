#include "cuda/table.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <tuple>

namespace gradcoord::kernels::cuda {
namespace {

// At an address that is no multiple of an element's size, no vector is ever aligned.
int Lead(const TensorView& view) {
  const size_t offset = reinterpret_cast<uintptr_t>(view.data) % kVectorBytes;
  const size_t width = ElementBytes(view.dtype);
  return offset % width == 0 ? static_cast<int>(offset / width) : 0;
}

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

}  // namespace

Item ItemOf(Kernel kernel, const AddTask& task) {
  const auto& [source, target, overwrite] = task;
  return {.kernel = kernel,
          .task = {.source = static_cast<const std::byte*>(source.data),
                   .target = static_cast<std::byte*>(target.data),
                   .size = source.size,
                   .extent = target.size,
                   .lead = Lead(source.size > 0 ? source : target),
                   .overwrite = overwrite},
          .device = target.device.index,
          .stream = target.stream,
          .source_stream = source.stream};
}

Item Summing(Kernel kernel, const SumShape& shape, const TensorView& view, size_t index) {
  Item item = ItemOf(kernel, {view, view});
  item.record_words = kFirstDigitWord + shape.Digits();
  item.index = index;
  return item;
}

Item Reading(const TensorView& tensor, int64_t first, size_t index) {
  Item item = Summing(ReadKernel(tensor.dtype, first != Backend::kNoChecksum),
                      SquaresShape(tensor.dtype), tensor, index);
  item.task.position = first;
  return item;
}

void SortItems(std::vector<Item>& items) {
  if (!std::is_sorted(items.begin(), items.end(), GoesBefore)) {
    std::sort(items.begin(), items.end(), GoesBefore);
  }
}

bool SharePlace(const Item& a, const Item& b) { return PlaceOf(a) == PlaceOf(b); }

size_t RecordBytes(std::span<const Item> items) {
  size_t bytes = 0;
  for (const Item& item : items) bytes += item.record_words * sizeof(Word);
  return bytes;
}

void WriteTable(std::span<const Item> items, Task* table, const Task* on_device, std::byte* records,
                std::vector<KernelLaunch>& launches) {
  launches.clear();
  for (size_t i = 0; i < items.size(); ++i) {
    const Item& item = items[i];
    if (launches.empty() || launches.back().kernel.function != item.kernel.function) {
      launches.push_back({item.kernel, {.tasks = on_device + i}});
    }
    Launch& launch = launches.back().launch;
    Task task = item.task;
    task.first_tile = launch.tiles;
    task.end_tile = launch.tiles += task.Tiles(item.kernel.tile_elements);
    ++launch.count;
    if (item.record_words > 0) task.target = records;
    records += item.record_words * sizeof(Word);
    table[i] = task;
  }
}

void AddDigits(const SumShape& shape, const Word* record, ExactSum& sum) {
  for (int i = 0; i < shape.Digits(); ++i) {
    const Int128 digit = static_cast<int64_t>(record[kFirstDigitWord + i]);
    // The lowest digits of float64's squares lie below any square, and so are always zero.
    if (digit == 0) continue;
    const int exponent = shape.Lowest() + i * SumShape::kDigitBits;
    const int excess = std::max(exponent - ExactSum::kHighestExponent, 0);
    sum.AddScaled(digit * (Int128{1} << excess), exponent - excess);
  }
}

void ReadRecord(DType dtype, const Word* record, TensorStats& stats) {
  // Maximum gives every NaN the same bits.
  stats.maximum = record == nullptr ? 0 : Maximum(0, std::bit_cast<double>(record[kMaximumWord]));
  stats.squares.Clear();
  stats.checksum = 0;
  if (record == nullptr || !std::isfinite(stats.maximum)) return;
  AddDigits(SquaresShape(dtype), record, stats.squares);
  stats.checksum = record[kChecksumWord];
}

}  // namespace gradcoord::kernels::cuda
