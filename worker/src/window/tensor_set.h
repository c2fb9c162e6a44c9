#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gradcoord/core/shard.h"
#include "gradcoord/kernels/cuda_backend.h"

namespace gradcoord::worker {

// Buffers of one type for the shards that are not frozen, in one allocation on each device that
// starts as zeros. An Accumulation owns it, and makes one call at a time.
class TensorSet {
 public:
  // Says why it could not, or nothing. `shards` have passed CheckShards. With no `place`, all are
  // on the CPU.
  std::optional<std::string> Allocate(std::span<const Shard> shards, DType dtype,
                                      const std::function<Place(std::string_view)>& place);

  size_t size() const { return names_.size(); }
  const std::string& name(size_t i) const { return names_[i]; }
  std::span<const TensorView> owned() const { return owned_; }
  std::span<const TensorView> padded() const { return padded_; }

  // Whether each tensor has a gradient. One that has none holds stale values.
  std::vector<bool> present;
  void Clear() { present.assign(size(), false); }

  // The allocation that `view` overlaps, or null.
  std::shared_ptr<void> MemoryOf(const TensorView& view) const;

  // Points `bytes` at a tensor's owned elements, or at their `copy` if they are on a GPU.
  std::optional<Error> Read(size_t i, std::vector<std::byte>& copy,
                            std::span<const std::byte>& bytes) const;
  // Replaces a tensor's owned elements, which makes it present.
  std::optional<Error> Write(size_t i, std::span<const std::byte> bytes);

 private:
  struct Block {
    std::shared_ptr<void> memory;
    size_t bytes = 0;
  };

  std::optional<std::string> AllocateOn(Device device);

  std::unique_ptr<kernels::CudaBackend> gpu_;  // Null unless a tensor is on one.
  std::vector<Block> blocks_;
  std::vector<std::string> names_;
  std::vector<TensorView> owned_;
  std::vector<TensorView> padded_;
};

}  // namespace gradcoord::worker
