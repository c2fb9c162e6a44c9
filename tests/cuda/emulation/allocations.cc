#include "allocations.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstring>
#include <iterator>
#include <new>

#include "threads.h"

namespace gradcoord::emulation {
namespace {

constexpr std::align_val_t kAlignment{256};
constexpr size_t kMargin = 256;  // On each side of device memory, for AddressSanitizer to watch.
constexpr size_t kLargest = size_t{1} << 30;
constexpr int kRubbish = 0xa5;

void Protect(void* mapping, size_t bytes, bool open) {
  if (mprotect(mapping, bytes, open ? PROT_READ | PROT_WRITE : PROT_NONE) != 0) {
    Fault("cannot protect device memory");
  }
}

}  // namespace

void* Allocations::Allocate(const Allocation& allocation) {
  if (allocation.bytes > kLargest) return nullptr;
  std::byte* data = nullptr;
  if (allocation.kind == MemoryKind::kDevice) {
    const size_t bytes = allocation.bytes + 2 * kMargin;
    void* mapping =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    std::memset(mapping, kRubbish, bytes);
    data = static_cast<std::byte*>(mapping) + kMargin;
    ASAN_POISON_MEMORY_REGION(mapping, kMargin);
    ASAN_POISON_MEMORY_REGION(data + allocation.bytes, kMargin);
    Protect(mapping, bytes, openings_ > 0);
    mappings_[mapping] = bytes;
  } else {
    data = static_cast<std::byte*>(operator new(allocation.bytes, kAlignment));
    std::memset(data, kRubbish, allocation.bytes);
  }
  by_address_[data] = allocation;
  return data;
}

void Allocations::Free(void* data) {
  const auto found = by_address_.find(static_cast<std::byte*>(data));
  if (found == by_address_.end()) Fault("freed what was not allocated");
  if (found->second.kind == MemoryKind::kDevice) {
    void* mapping = static_cast<std::byte*>(data) - kMargin;
    ASAN_UNPOISON_MEMORY_REGION(mapping, mappings_[mapping]);
    munmap(mapping, mappings_[mapping]);
    mappings_.erase(mapping);
  } else {
    operator delete(data, kAlignment);
  }
  by_address_.erase(found);
}

Allocations::Allocation Allocations::Find(const void* data, size_t bytes) const {
  const auto* begin = static_cast<const std::byte*>(data);
  const auto after = by_address_.upper_bound(begin);
  if (after == by_address_.begin()) return {};
  const auto& [start, allocation] = *std::prev(after);
  return begin + bytes <= start + allocation.bytes ? allocation : Allocation{};
}

void Allocations::Open() {
  if (openings_++ > 0) return;
  for (const auto& [mapping, bytes] : mappings_) Protect(mapping, bytes, true);
}

void Allocations::Close() {
  if (--openings_ > 0) return;
  for (const auto& [mapping, bytes] : mappings_) Protect(mapping, bytes, false);
}

}  // namespace gradcoord::emulation
