#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "cuda/table.h"
#include "cuda/workspace.h"

namespace gradcoord::kernels::cuda {

// The tasks of one pass. For each device and stream they become one upload of a table, one launch
// for each kernel and, if they are sums, one readback. Its list is kept from pass to pass.
class Batch {
 public:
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
  std::optional<Error> LaunchAll(int device, cudaStream_t stream, Factor factor);

  const int max_blocks_;
  std::deque<Workspace> workspaces_;
  std::vector<Item> items_;
  std::vector<KernelLaunch> launches_;
};

}  // namespace gradcoord::kernels::cuda
