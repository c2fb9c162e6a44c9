#include "step/binding.h"

#include <algorithm>
#include <utility>

#include "gradcoord/core/sketch.h"
#include "gradcoord/core/text.h"

namespace gradcoord::worker {

Binding::Binding(std::vector<Shard> shards) : shards_(std::move(shards)) {
  for (const Shard& shard : shards_) {
    by_name_.emplace(shard.name, static_cast<int>(extents_.size()));
    extents_.push_back({OwnedElements(shard), Slots(shard)});
  }
  shard_indices_.reserve(shards_.size());
  owned_.reserve(shards_.size());
  row_hashes_.reserve(shards_.size());
  orders_.reserve(shards_.size());
  tasks_.reserve(shards_.size());
  buffers_.Reserve(shards_.size());
}

std::optional<std::string> Binding::Bind(std::span<const Gradient> gradients, bool unscaling) {
  ++calls_;
  shard_indices_.clear();
  owned_.clear();
  row_hashes_.clear();
  orders_.clear();
  tasks_.clear();
  buffers_.Clear();
  size_t next = 0;
  for (const Gradient& gradient : gradients) {
    if (auto problem = Claim(gradient.name, next)) return problem;
    if (auto problem = BindOne(gradient, static_cast<int>(next++), unscaling)) return problem;
  }
  return std::nullopt;
}

std::optional<std::string> Binding::CheckComplete(std::span<const std::string_view> absent) {
  size_t next = 0;
  for (const std::string_view name : absent) {
    if (auto problem = Claim(name, next)) return problem;
    ++next;
  }
  for (size_t i = 0; i < shards_.size(); ++i) {
    if (shards_[i].frozen || extents_[i].last_bound == calls_) continue;
    const auto expected =
        std::count_if(shards_.begin(), shards_.end(), [](const Shard& s) { return !s.frozen; });
    return "expected " + FormatCount(expected, "tensor") + " and got " +
           std::to_string(owned_.size() + absent.size()) + ": " + Quote(shards_[i].name) +
           " is missing. Name a tensor that has no gradient too, without values";
  }
  return std::nullopt;
}

// Finds the shard and marks it as given. `shard` comes in as a guess: gradients usually keep the
// declared order, which needs no hashing.
std::optional<std::string> Binding::Claim(std::string_view name, size_t& shard) {
  if (shard == shards_.size() || shards_[shard].name != name) {
    const auto found = by_name_.find(name);
    if (found == by_name_.end()) {
      return "a gradient was given for " + Quote(name) +
             ", which this rank did not declare. Declare every floating parameter that it holds";
    }
    shard = found->second;
  }
  if (std::exchange(extents_[shard].last_bound, calls_) != calls_) return std::nullopt;
  return NameBuffer(static_cast<int>(shard), false) + " was given twice";
}

std::optional<std::string> Binding::BindOne(const Gradient& gradient, int shard, bool unscaling) {
  if (shards_[shard].frozen) {
    return "a gradient was given for " + Quote(gradient.name) +
           ", which is declared frozen. Leave it out, or declare the layout again";
  }
  Extent extent = extents_[shard];
  uint64_t row_hash = 0;
  if (gradient.row_length != 0) {
    const int64_t end = extent.owned / gradient.row_length;
    bool fits = gradient.row_length > 0;
    for (int64_t last = -1; const int64_t row : gradient.rows) {
      fits = fits && row > std::exchange(last, row) && row < end;
      row_hash += sketch::Mix(~static_cast<uint64_t>(row));
    }
    if (!fits) {
      return NameBuffer(shard, false) + " is sparse, and its rows do not ascend within the shard";
    }
    extent.owned = extent.slots = std::ssize(gradient.rows) * gradient.row_length;
  }
  if (auto problem = AddBuffer(gradient.values, extent, shard, false)) return problem;
  if (gradient.out) {
    if (!gradient.write) return NameBuffer(shard, true) + " was given, but `write` is off";
    if (auto problem = AddBuffer(*gradient.out, extent, shard, true)) return problem;
    if (gradient.out->dtype != DType::kFloat32 && gradient.out->dtype != DType::kFloat64) {
      return NameBuffer(shard, true) + " is " + DTypeName(gradient.out->dtype) +
             "; it must be float32 or float64";
    }
    if (gradient.out->device != gradient.values.device) {
      return NameBuffer(shard, true) + " is not on its gradient's device";
    }
  } else if (unscaling && gradient.write && gradient.values.dtype == DType::kFloat16) {
    return NameBuffer(shard, false) +
           " is float16, and unscaling it in place would lose what the loss scale saved. Give it "
           "a float32 `out` buffer";
  }
  TensorView owned = gradient.values;
  owned.size = extent.owned;
  row_hashes_.push_back(row_hash);
  shard_indices_.push_back(shard);
  owned_.push_back(owned);
  orders_.push_back(gradient.order);
  if (gradient.write) tasks_.push_back({owned, gradient.out.value_or(gradient.values)});
  return std::nullopt;
}

std::optional<std::string> Binding::AddBuffer(const TensorView& view, const Extent& extent,
                                              int shard, bool out) {
  using std::to_string;
  if (view.size < extent.owned || view.size > extent.slots) {
    return NameBuffer(shard, out) + " has " + FormatCount(view.size, "element") + "; expected " +
           to_string(extent.owned) +
           (extent.slots > extent.owned ? ", or up to " + to_string(extent.slots) + " with padding"
                                        : "");
  }
  if (view.size == 0) return std::nullopt;
  if (view.data == nullptr) return NameBuffer(shard, out) + " has a null pointer";
  buffers_.Add(view, 2 * static_cast<size_t>(shard) + (out ? 1 : 0));
  return std::nullopt;
}

std::optional<std::string> Binding::FindOverlap() {
  const auto pair = buffers_.FindOverlap();
  if (!pair) return std::nullopt;
  const auto is_out = [](size_t number) { return number % 2 == 1; };
  const auto name = [&](size_t number) {
    return NameBuffer(static_cast<int>(number / 2), is_out(number));
  };
  return name(pair->first) + " and " + name(pair->second) + " overlap in memory. " +
         (is_out(pair->first) || is_out(pair->second)
              ? "Each `out` buffer must be separate"
              : "Declare a tied parameter once, under one name");
}

std::string Binding::NameBuffer(int shard, bool out) const {
  return (out ? "the `out` buffer of " : "the gradient of ") + Quote(shards_[shard].name);
}

}  // namespace gradcoord::worker
