#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "gradcoord/kernels/tensor_view.h"

namespace gradcoord::kernels {

// The memory of one call's buffers, to find those that overlap. Each has a number, which is the
// caller's to choose. Its owner keeps it between calls so that they do not allocate, and uses it
// from one thread at a time.
class Extents {
 public:
  void Reserve(size_t buffers) {
    for (auto* list : {&added_, &apart_, &sorted_}) list->reserve(buffers);
  }
  void Clear() { added_.clear(); }

  void Add(const TensorView& view, size_t number) {
    const auto begin = reinterpret_cast<uintptr_t>(view.data);
    if (view.size > 0) added_.push_back({begin, begin + view.bytes(), number});
  }

  // Two that overlap, in the order of their addresses.
  std::optional<std::pair<size_t, size_t>> FindOverlap() {
    if (added_ == apart_) return std::nullopt;
    sorted_ = added_;
    std::sort(sorted_.begin(), sorted_.end(), [](const Extent& a, const Extent& b) {
      return std::tie(a.begin, a.number) < std::tie(b.begin, b.number);
    });
    const auto first =
        std::adjacent_find(sorted_.begin(), sorted_.end(),
                           [](const Extent& a, const Extent& b) { return b.begin < a.end; });
    if (first == sorted_.end()) {
      apart_ = added_;
      return std::nullopt;
    }
    const std::pair numbers(first[0].number, first[1].number);
    apart_.clear();
    sorted_.clear();
    return numbers;
  }

  // After FindOverlap has found none: one that overlaps `view`.
  std::optional<size_t> FindOverlapWith(const TensorView& view) const {
    const auto begin = reinterpret_cast<uintptr_t>(view.data);
    const auto next = std::partition_point(sorted_.begin(), sorted_.end(),
                                           [&](const Extent& each) { return each.end <= begin; });
    if (view.size > 0 && next != sorted_.end() && next->begin < begin + view.bytes()) {
      return next->number;
    }
    return std::nullopt;
  }

 private:
  struct Extent {
    uintptr_t begin;
    uintptr_t end;
    size_t number;

    bool operator==(const Extent&) const = default;
  };

  std::vector<Extent> added_;
  // The last ones in which no overlap was found, as they were added and by address. A trainer's
  // buffers seldom move.
  std::vector<Extent> apart_;
  std::vector<Extent> sorted_;
};

}  // namespace gradcoord::kernels
