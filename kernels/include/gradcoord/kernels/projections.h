#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "gradcoord/core/sketch.h"
#include "gradcoord/kernels/backends.h"

namespace gradcoord::kernels {

// Running projections of tensors, in numbered slots that start at zero. A GPU's tensors are added
// on that GPU. Its owner makes one call at a time, from any thread.
class Projections {
 public:
  // `backends` outlives it, and is in no other call meanwhile.
  Projections(Backends& backends, size_t slots);

  // Adds the elements times `weight` to the slot's sums, and their squares times `weight` to its
  // squares. They have the positions from `first` on, modulo 2^64. On a GPU this only queues one
  // kernel on the view's stream.
  [[nodiscard]] std::optional<Error> Add(size_t slot, const TensorView& view, uint64_t first,
                                         double weight);

  // Waits for what was added, gives each slot's total, and starts again from zero.
  [[nodiscard]] std::optional<Error> Take(std::span<sketch::Projection> totals);
};

}  // namespace gradcoord::kernels
