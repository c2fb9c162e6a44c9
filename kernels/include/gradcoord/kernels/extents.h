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
  void Reserve(size_t buffers) { extents_.reserve(buffers); }
  void Clear() { extents_.clear(); }

  void Add(const TensorView& view, size_t number) {
    const auto begin = reinterpret_cast<uintptr_t>(view.data);
    if (view.size > 0) extents_.push_back({begin, begin + view.bytes(), number});
  }

  // Two that overlap, in the order of their addresses.
  std::optional<std::pair<size_t, size_t>> FindOverlap() {
    const auto lower = [](const Extent& a, const Extent& b) {
      return std::tie(a.begin, a.number) < std::tie(b.begin, b.number);
    };
    if (!std::is_sorted(extents_.begin(), extents_.end(), lower)) {
      std::sort(extents_.begin(), extents_.end(), lower);
    }
    const auto first =
        std::adjacent_find(extents_.begin(), extents_.end(),
                           [](const Extent& a, const Extent& b) { return b.begin < a.end; });
    if (first == extents_.end()) return std::nullopt;
    return std::pair(first[0].number, first[1].number);
  }

  // After FindOverlap has found none: one that overlaps `view`.
  std::optional<size_t> FindOverlapWith(const TensorView& view) const {
    const auto begin = reinterpret_cast<uintptr_t>(view.data);
    const auto next = std::partition_point(extents_.begin(), extents_.end(),
                                           [&](const Extent& each) { return each.end <= begin; });
    if (view.size > 0 && next != extents_.end() && next->begin < begin + view.bytes()) {
      return next->number;
    }
    return std::nullopt;
  }

 private:
  struct Extent {
    uintptr_t begin;
    uintptr_t end;
    size_t number;
  };

  std::vector<Extent> extents_;
};

}  // namespace gradcoord::kernels
