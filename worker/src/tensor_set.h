#pragma once

#include <cstdlib>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradcoord/core/shard.h"
#include "gradcoord/kernels/tensor_view.h"

namespace gradcoord::worker {

// Buffers of one type for the shards that are not frozen, in one allocation that starts as zeros.
class TensorSet {
 public:
  // Says why it could not, or nothing. `shards` have passed CheckShards.
  std::optional<std::string> Allocate(std::span<const Shard> shards, DType dtype);

  size_t size() const { return names_.size(); }
  const std::string& name(size_t i) const { return names_[i]; }
  std::span<const TensorView> owned() const { return owned_; }
  std::span<const TensorView> padded() const { return padded_; }

  bool Overlaps(const TensorView& view) const;

 private:
  std::unique_ptr<void, decltype(&std::free)> memory_{nullptr, std::free};
  size_t bytes_ = 0;
  std::vector<std::string> names_;
  std::vector<TensorView> owned_;
  std::vector<TensorView> padded_;
};

}  // namespace gradcoord::worker
