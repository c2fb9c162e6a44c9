#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "budget.h"
#include "gradcoord/core/limits.h"

namespace gradcoord::server {

// One member's shard of a partition.
struct Holder {
  int32_t shard_world;
  int32_t shard_rank;
  int32_t member;  // Its index in the group.
  int32_t slot;    // Its index among that member's compared shards.
  int64_t elements;
};

// Calls `visit` with each run of `holders` in which `field` is equal.
template <typename Visit>
void ForEachRun(std::span<const Holder> holders, int32_t Holder::*field, const Visit& visit) {
  while (!holders.empty()) {
    size_t end = 1;
    while (end < holders.size() && holders[end].*field == holders[0].*field) ++end;
    visit(holders.first(end));
    holders = holders.subspan(end);
  }
}

// A partition with more than one copy, in a layout that holds.
struct ComparedPartition {
  std::string name;
  std::vector<Holder> holders;  // By shard_world, then shard_rank, then member.
  bool flat;                    // All follow the flat rule, which says where each element lies.
};

// Spaces out a warning that every step would give, and the second trip that it takes.
class Reminder {
 public:
  // Once a step. Whether to warn now.
  bool IsDue(bool has_cause) {
    if (steps_left_ > 0) --steps_left_;
    if (!has_cause || steps_left_ > 0) return false;
    steps_left_ = kSteps;
    return true;
  }

 private:
  static constexpr int kSteps = 100;
  int steps_left_ = 0;
};

// What the coordinator keeps of a layout that holds.
struct Layout {
  explicit Layout(Budget& budget) : memory(budget) {}

  std::vector<ComparedPartition> compared;
  std::vector<int> compared_counts;      // For each member, how many compared shards it has.
  std::vector<uint32_t> replica_counts;  // The distinct values of `replicas`.
  Reminder replica_warning;
  Reminder bits_warning;
  Reminder balance_warning;
  Reservation memory;
};

// A group's layouts, numbered from 1. The one unused for longest makes room for a new one. Its
// Group owns it. Not thread-safe.
class Layouts {
 public:
  // Keeps at most limits::kLayouts, and besides the new one no more than fit in `bytes`.
  uint64_t Add(std::shared_ptr<Layout> layout, size_t bytes) {
    size_t held = 0;
    for (const auto& [id, kept] : entries_) held += kept->memory.bytes();
    while (entries_.size() >= limits::kLayouts || held > bytes) {
      held -= entries_.back().second->memory.bytes();
      entries_.pop_back();
    }
    return entries_.emplace_front(++last_id_, std::move(layout)).first;
  }

  // Null if there is none.
  std::shared_ptr<Layout> Use(uint64_t id) {
    const auto found = std::ranges::find(entries_, id, &Entry::first);
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->second;
  }

  void ContinueAfter(uint64_t id) { last_id_ = id; }
  void Clear() { entries_.clear(); }

 private:
  using Entry = std::pair<uint64_t, std::shared_ptr<Layout>>;

  std::list<Entry> entries_;  // With their ids, most recently used first.
  uint64_t last_id_ = 0;
};

}  // namespace gradcoord::server
