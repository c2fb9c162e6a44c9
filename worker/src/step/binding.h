#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "gradcoord/kernels/backend.h"
#include "gradcoord/kernels/extents.h"
#include "gradcoord/worker/layout.h"

namespace gradcoord::worker {

// Calls `visit(elements, offset)` for each stretch of a gradient's `owned` elements that lies
// together in its shard, until that returns an error.
template <typename Visit>
std::optional<Error> ForEachStretch(const Gradient& gradient, const TensorView& owned,
                                    const Visit& visit) {
  const int64_t length = gradient.row_length;
  if (length == 0) return visit(owned, 0);
  for (int64_t i = 0; i < std::ssize(gradient.rows); ++i) {
    const TensorView row = kernels::Part(owned, i * length, (i + 1) * length);
    if (auto error = visit(row, gradient.rows[i] * length)) return error;
  }
  return std::nullopt;
}

// Matches one call's gradients to the declared shards, and checks everything about their buffers.
// Its lists are reused, so a step allocates nothing here. The step that owns it is its only caller.
class Binding {
 public:
  // `shards` have passed CheckShards.
  explicit Binding(std::vector<Shard> shards);
  Binding(const Binding&) = delete;
  Binding& operator=(const Binding&) = delete;

  const std::vector<Shard>& shards() const { return shards_; }

  // Says what is wrong with the gradients, or fills in the lists below. `unscaling` is whether the
  // write pass will undo a loss scale.
  std::optional<std::string> Bind(std::span<const Gradient> gradients, bool unscaling);

  // After Bind, these say what else is wrong: two buffers overlap; or a shard that is not frozen
  // has no gradient and is not among the `absent`.
  std::optional<std::string> FindOverlap();
  std::optional<std::string> CheckComplete(std::span<const std::string_view> absent);

  // One entry for each gradient.
  std::span<const int> shard_indices() const { return shard_indices_; }
  std::span<const TensorView> owned() const { return owned_; }          // Without the padding.
  std::span<const uint64_t> row_hashes() const { return row_hashes_; }  // 0 unless it is sparse.
  std::span<const uint32_t> orders() const { return orders_; }
  // One for each that is written.
  std::span<const kernels::ScaleTask> tasks() const { return tasks_; }

 private:
  struct Extent {
    int64_t owned;
    int64_t slots;
    uint64_t last_bound = 0;  // The call that last gave it a gradient.
  };

  std::optional<std::string> BindOne(const Gradient& gradient, int shard, bool unscaling);
  std::optional<std::string> AddBuffer(const TensorView& view, const Extent& extent, int shard,
                                       bool out);
  std::optional<std::string> Claim(std::string_view name, size_t& shard);
  std::string NameBuffer(int shard, bool out) const;

  std::vector<Shard> shards_;
  std::vector<Extent> extents_;
  std::unordered_map<std::string_view, int> by_name_;
  uint64_t calls_ = 0;

  std::vector<int> shard_indices_;
  std::vector<TensorView> owned_;
  std::vector<uint64_t> row_hashes_;
  std::vector<uint32_t> orders_;
  std::vector<kernels::ScaleTask> tasks_;
  kernels::Extents buffers_;  // A shard's gradient is number 2 * shard, and its `out` the next.
};

}  // namespace gradcoord::worker
