#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "cuda/launch.h"
#include "cuda/workspace.h"

namespace gradcoord::kernels::cuda {

// The tasks of one pass. For each device and stream they become one upload of a table, one launch
// for each kernel and, if they are sums, one readback. Its list is kept from pass to pass.
class Batch {
 public:
  struct Item {
    Kernel kernel;
    Task task;  // Without its tiles, or a record's address.
    int device = 0;
    void* stream = nullptr;
    void* source_stream = nullptr;  // Ordered before and after the task, if it is another.
    size_t record_words = 0;
    size_t index = 0;  // The caller's own.
  };

  // Takes the record of the item that has `index`.
  using Collect = std::function<void(size_t index, const Word* record)>;

  // `max_blocks` is that of CudaOptions.
  Batch(int devices, int max_blocks);

  void Clear() { items_.clear(); }
  // Leaves out an item that has no elements to visit. Its device exists.
  void Add(const Item& item);

  // Queues the items. If they have records, waits for each and collects it.
  [[nodiscard]] std::optional<Error> Run(Factor factor, const Collect& collect = {});

 private:
  // The items share their device, which is current, and their streams.
  std::optional<Error> RunTogether(std::span<const Item> items, Factor factor,
                                   const Collect& collect);
  std::optional<Error> LaunchAll(std::span<const Item> items, const Workspace::Slot& slot,
                                 Factor factor);

  const int max_blocks_;
  std::deque<Workspace> workspaces_;
  std::vector<Item> items_;
};

}  // namespace gradcoord::kernels::cuda
