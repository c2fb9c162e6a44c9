#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "budget.h"
#include "gradcoord/core/limits.h"
#include "operations/partition.h"

namespace gradcoord::server {

// What the coordinator keeps of a layout that holds.
struct Layout {
  explicit Layout(Budget& budget) : memory(budget) {}

  std::vector<ComparedPartition> compared;
  std::vector<int> compared_counts;      // For each member, how many compared shards it has.
  std::vector<uint32_t> replica_counts;  // The distinct values of `replicas`.
  int steps_until_inquiry = 0;           // Under ReplicaCheck::kWarn.
  Reservation memory;
};

// A group's layouts, numbered from 1. The one unused for longest makes room for a new one. Its
// Group owns it. Not thread-safe.
class Layouts {
 public:
  static constexpr size_t kKept = limits::kLayouts;

  // Keeps at most kKept, and besides the new one no more than fit in `bytes`.
  uint64_t Add(std::shared_ptr<Layout> layout, size_t bytes) {
    size_t held = 0;
    for (const auto& [id, entry] : entries_) held += entry.layout->memory.bytes();
    while (entries_.size() >= kKept || held > bytes) {
      const auto oldest = std::min_element(entries_.begin(), entries_.end(), [](auto& a, auto& b) {
        return a.second.used < b.second.used;
      });
      held -= oldest->second.layout->memory.bytes();
      entries_.erase(oldest);
    }
    entries_[++last_id_] = {std::move(layout), ++uses_};
    return last_id_;
  }

  // Null if there is none.
  std::shared_ptr<Layout> Use(uint64_t id) {
    const auto found = entries_.find(id);
    if (found == entries_.end()) return nullptr;
    found->second.used = ++uses_;
    return found->second.layout;
  }

  void ContinueAfter(uint64_t id) { last_id_ = id; }
  void Clear() { entries_.clear(); }

 private:
  struct Entry {
    std::shared_ptr<Layout> layout;
    uint64_t used = 0;
  };

  std::map<uint64_t, Entry> entries_;
  uint64_t last_id_ = 0;
  uint64_t uses_ = 0;
};

}  // namespace gradcoord::server
