#include "tensor_set.h"

#include <cstddef>
#include <cstdint>

namespace gradcoord::worker {
namespace {

constexpr size_t kCacheLine = 64;

size_t WholeLines(size_t bytes) { return (bytes + kCacheLine - 1) / kCacheLine * kCacheLine; }

}  // namespace

std::optional<std::string> TensorSet::Allocate(std::span<const Shard> shards, DType dtype) {
  bytes_ = kCacheLine;  // Room to align the first.
  for (const Shard& shard : shards) {
    if (shard.frozen) continue;
    names_.push_back(shard.name);
    owned_.push_back({nullptr, OwnedElements(shard), dtype});
    padded_.push_back({nullptr, Slots(shard), dtype});
    if (__builtin_add_overflow(bytes_, WholeLines(padded_.back().bytes()), &bytes_)) {
      return "the window's tensors do not fit in memory";
    }
  }
  memory_.reset(std::calloc(bytes_, 1));
  if (memory_ == nullptr) {
    return "the window's " + std::to_string(bytes_) + " bytes do not fit in memory";
  }
  auto* next = static_cast<std::byte*>(memory_.get());
  next += kCacheLine - reinterpret_cast<uintptr_t>(next) % kCacheLine;
  for (size_t i = 0; i < size(); ++i) {
    owned_[i].data = padded_[i].data = next;
    next += WholeLines(padded_[i].bytes());
  }
  return std::nullopt;
}

bool TensorSet::Overlaps(const TensorView& view) const {
  const auto begin = reinterpret_cast<uintptr_t>(memory_.get());
  const auto start = reinterpret_cast<uintptr_t>(view.data);
  return view.size > 0 && start < begin + bytes_ && begin < start + view.bytes();
}

}  // namespace gradcoord::worker
