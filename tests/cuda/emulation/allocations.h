#pragma once

#include <cstddef>
#include <map>

namespace gradcoord::emulation {

enum class MemoryKind { kPageable, kPinned, kManaged, kDevice };

// The memory that the emulated runtime has handed out.
class Allocations {
 public:
  struct Allocation {
    MemoryKind kind = MemoryKind::kPageable;
    int device = 0;
    size_t bytes = 0;
  };

  // Null if there is no room.
  void* Allocate(const Allocation& allocation);
  // `data` came from Allocate.
  void Free(void* data);

  // The allocation that holds all of these bytes; pageable if none does.
  Allocation Find(const void* data, size_t bytes) const;

  // Device memory can be touched only while it is open. Calls come in pairs, which may overlap.
  void Open();
  void Close();

 private:
  std::map<const std::byte*, Allocation> by_address_;
  std::map<void*, size_t> mappings_;
  int openings_ = 0;
};

}  // namespace gradcoord::emulation
