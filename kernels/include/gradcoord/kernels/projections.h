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
  // kernel on the view's stream, which must last until Take. A device's first call also allocates
  // its table, and waits.
  [[nodiscard]] std::optional<Error> Add(size_t slot, const TensorView& view, uint64_t first,
                                         double weight);

  // Waits for what was added, gives each slot's total, and starts again from zero, even if a
  // GPU has failed.
  [[nodiscard]] std::optional<Error> Take(std::span<sketch::Projection> totals);

  // As Take, for a step that is queued at `place`. If all that was added on GPUs was added there,
  // it does not wait, and leaves that part to the step: `rest` is then set to fetch it, one
  // Projection for each slot. If the step cannot be queued, call Abandon.
  [[nodiscard]] std::optional<Error> TakeQueued(Place place, std::span<sketch::Projection> totals,
                                                std::optional<Fetch>& rest);
  void Abandon() { tables_.clear(); }

 private:
  // The slots on one GPU.
  struct Table {
    Device device;
    std::shared_ptr<void> memory;
    std::vector<void*> streams;      // That have added to it since it was zero.
    std::optional<void*> zeroed_on;  // The stream, if that may still be queued.
  };

  // Sets `slots` to the device's, and notes the stream.
  std::optional<Error> UseTable(Place place, sketch::Projection*& slots);
  // Adds the table to `totals`, and zeroes it.
  std::optional<Error> Drain(Table& table, std::span<sketch::Projection> totals);

  Backends& backends_;
  std::vector<sketch::Projection> host_;
  std::vector<Table> tables_;
};

}  // namespace gradcoord::kernels
