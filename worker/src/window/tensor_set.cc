#include "window/tensor_set.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

namespace gradcoord::worker {
namespace {

constexpr size_t kCacheLine = 64;

size_t WholeLines(size_t bytes) { return (bytes + kCacheLine - 1) / kCacheLine * kCacheLine; }

}  // namespace

std::optional<std::string> TensorSet::Allocate(
    std::span<const Shard> shards, DType dtype,
    const std::function<Place(std::string_view)>& place) {
  for (const Shard& shard : shards) {
    if (shard.frozen) continue;
    const auto [device, stream] = place ? place(shard.name) : Place{};
    names_.push_back(shard.name);
    owned_.push_back({nullptr, OwnedElements(shard), dtype, device, stream});
    padded_.push_back({nullptr, Slots(shard), dtype, device, stream});
  }
  Clear();
  for (const TensorView& view : padded_) {
    if (view.data != nullptr) continue;
    if (auto problem = AllocateOn(view.device)) return problem;
  }
  return std::nullopt;
}

std::optional<std::string> TensorSet::AllocateOn(Device device) {
  Block block{.bytes = kCacheLine};  // Room to align the first.
  for (const TensorView& view : padded_) {
    if (view.device == device &&
        __builtin_add_overflow(block.bytes, WholeLines(view.bytes()), &block.bytes)) {
      return "the window's tensors do not fit in memory";
    }
  }
  if (device.type == DeviceType::kCpu) {
    block.memory.reset(std::calloc(block.bytes, 1), std::free);
    if (block.memory == nullptr) {
      return "the window's " + std::to_string(block.bytes) + " bytes do not fit in memory";
    }
  } else {
    std::optional<Error> error = gpu_ ? std::nullopt : kernels::MakeCudaBackend(gpu_);
    if (!error) error = gpu_->Allocate(device.index, block.bytes, block.memory);
    if (error) return error->message;
  }
  auto* next = static_cast<std::byte*>(block.memory.get());
  next += kCacheLine - reinterpret_cast<uintptr_t>(next) % kCacheLine;
  for (size_t i = 0; i < size(); ++i) {
    if (padded_[i].device != device) continue;
    owned_[i].data = padded_[i].data = next;
    next += WholeLines(padded_[i].bytes());
  }
  blocks_.push_back(std::move(block));
  return std::nullopt;
}

// A process's devices share one space of addresses.
std::shared_ptr<void> TensorSet::MemoryOf(const TensorView& view) const {
  const auto start = reinterpret_cast<uintptr_t>(view.data);
  for (const Block& block : blocks_) {
    const auto begin = reinterpret_cast<uintptr_t>(block.memory.get());
    if (start < begin + block.bytes && begin < start + view.bytes()) return block.memory;
  }
  return nullptr;
}

std::optional<Error> TensorSet::Read(size_t i, std::vector<std::byte>& copy,
                                     std::span<const std::byte>& bytes) const {
  const TensorView& view = owned_[i];
  if (view.device.type == DeviceType::kCpu) {
    bytes = {static_cast<const std::byte*>(view.data), view.bytes()};
    return std::nullopt;
  }
  copy.resize(view.bytes());
  bytes = copy;
  return gpu_->CopyToHost(view, copy.data());
}

std::optional<Error> TensorSet::Write(size_t i, std::span<const std::byte> bytes) {
  present[i] = true;
  const TensorView& view = owned_[i];
  if (view.device.type == DeviceType::kCuda && !bytes.empty()) {
    return gpu_->CopyFromHost(bytes.data(), view);
  }
  std::ranges::copy(bytes, static_cast<std::byte*>(view.data));
  return std::nullopt;
}

}  // namespace gradcoord::worker
