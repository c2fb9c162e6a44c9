#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "gradcoord/worker/layout.h"
#include "gradcoord/worker/loss.h"
#include "gradcoord/worker/window_totals.h"

namespace gradcoord {

struct TensorSpec {
  std::string name;
  int64_t elements = 0;
};

// One of the accumulator's tensors. No `values` means that it has no gradient.
struct NamedTensor {
  std::string_view name;
  std::optional<TensorView> values;
};

// Sums tensors across ranks, on the caller's tensor engine.
struct TensorReduction {
  // The tensors of a microbatch, such as whole parameters' gradients. By default, the shards.
  std::vector<TensorSpec> inputs;

  // Reads `local`, one for each input, and writes `shards`: one for each shard that is not frozen,
  // in the declared order, padded to Slots(shard). All have the accumulator's type.
  std::function<absl::Status(std::span<const TensorView> local, std::span<const TensorView> shards)>
      reduce;

  // Reduce once a window. Otherwise after each microbatch, of which all ranks need equally many.
  bool sync_on_last = true;

  // Whether `shards` must be the sums of what `reduce` was given, to within bfloat16's rounding. It
  // takes inputs that are the shards, or their whole partitions under the flat rule, and ranks with
  // a batch each. For other cases, call the layout's CheckBalance first, and add to that.
  BalanceCheck balance_check = BalanceCheck::kError;
};

struct AccumulatorOptions {
  int64_t steps = 4;  // Microbatches in a full window.
  Normalize normalize = Normalize::kWeight;
  DType dtype = DType::kFloat32;  // Or float64.
  // For each window's step. The accumulator sets `divisor`; `step` is the first window's,
  // by default 1, and rises with each update.
  StepSettings settings;
  // Where the sums of each named tensor are kept, and so where its gradients must be. By default,
  // on the CPU. The accumulator keeps the function and the streams.
  std::function<Place(std::string_view name)> place;
  // A tensor's first gradient moves its sum to that gradient's device and stream, if the device is
  // another, and a later one on another device is refused. A tensor that has had none goes with
  // the first gradient of the first microbatch, and a reduction's shard with the input of its name.
  // A move allocates all buffers anew, which ends the life of earlier views unless they are held.
  bool follow_gradients = false;
};

struct WindowResult : StepResult {
  // Normalised and clipped, zeros if `skipped`, or the raw sums if not `finite`; without padding.
  // They belong to the accumulator, and are valid until its next microbatch or Restore.
  std::span<const NamedTensor> gradients;
};

struct BackwardResult {
  double loss_sum = 0;
  double weight = 0;
  bool ran = false;                    // Whether backward was called.
  std::optional<double> mean;          // The microbatch's own; none at weight 0.
  std::optional<WindowResult> window;  // If this microbatch filled it.
};

// Backpropagates `seed` times the loss sum, and returns the gradients, which must stay valid until
// the accumulator's call returns. The seed is the loss scale, over the window's weight if that was
// announced; or 0 at weight 0.
using BackwardSignature = absl::StatusOr<std::span<const NamedTensor>>(double seed);

// A BackwardSum whose scalars are still being read. Until it is finished or destroyed, its
// accumulator refuses other microbatches, and Flush. Destroying it unfinished leaves the window
// unchanged.
class PendingBackward {
 public:
  PendingBackward(PendingBackward&&) = default;
  PendingBackward& operator=(PendingBackward&&) = delete;
  ~PendingBackward();

  bool ready() const;  // Whether the read has arrived, or is deferred until Finish.

  // Waits for the read, and runs backward on this thread. Call it once.
  absl::StatusOr<BackwardResult> Finish();

 private:
  friend class Accumulator;
  PendingBackward() = default;

  std::shared_ptr<worker::Accumulation> accumulation_;
  std::future<absl::StatusOr<LocalLoss>> read_;
  std::function<BackwardSignature> backward_;
};

// Sums a window of microbatches in place, so that they train as the whole batch would. One call at
// a time. A microbatch that is refused adds nothing.
//
// Bound to a layout, each window ends in one round, and a rank's refused call fails the group's
// next round on every rank. The window is kept after any error. The rank at fault has skipped its
// collectives, so break the engine in `on_failure` and build it anew. Then every rank calls Reset,
// or those whose windows are full call Flush while the others give the microbatches that they lack.
// A failed Create and a dropped PendingBackward tell no peer, so call Abort if the rank gives up.
//
// After its first window, one that is alone allocates nothing, and a bound one only its messages.
class Accumulator {
 public:
  // Alone in one process, on `threads` threads; 0 means all that it may use.
  static absl::StatusOr<Accumulator> Create(std::vector<TensorSpec> tensors,
                                            const AccumulatorOptions& options = {},
                                            int threads = 0);

  // Bound to a layout. With no `reduction`, a microbatch's tensors are the layout's shards, which
  // the tensor engine has summed already.
  static absl::StatusOr<Accumulator> Create(const Layout& layout,
                                            const AccumulatorOptions& options = {},
                                            std::optional<TensorReduction> reduction = {});

  Accumulator(Accumulator&&) = default;
  Accumulator& operator=(Accumulator&&) = default;

  // As Layout::AnnounceWeights, before a window's first microbatch and under Normalize::kWeight.
  // When bound it is a round. The window's gradients are then those of each term over its total,
  // times the loss scale, and StepTotals takes the terms' undivided sums. Until that window is
  // finished or discarded it cannot be saved.
  absl::StatusOr<TermWeights> AnnounceWeights(const TermWeights& weights);

  // Adds a microbatch: every tensor once, in any order and of any type, scaled by the loss scale.
  // Returns the result if it fills the window. The weight matters under every normalisation: when
  // alone, a microbatch of weight 0 adds nothing.
  absl::StatusOr<std::optional<WindowResult>> Step(std::span<const NamedTensor> gradients,
                                                   const LocalLoss& loss);
  // The same, with the exact totals of ReduceTerms, or with a loss that has terms.
  absl::StatusOr<std::optional<WindowResult>> StepTotals(std::span<const NamedTensor> gradients,
                                                         const LossTotals& loss);

  // Runs `backward` on an unscaled loss sum, and adds what it returns. At weight 0 an accumulator
  // that is alone skips it; a bound one does not, because it may hold a collective.
  absl::StatusOr<BackwardResult> BackwardSum(const LocalLoss& loss,
                                             absl::FunctionRef<BackwardSignature> backward);

  // The same, for scalars that are still on their way from a device.
  absl::StatusOr<PendingBackward> BackwardSumAsync(std::future<absl::StatusOr<LocalLoss>> read,
                                                   std::function<BackwardSignature> backward);

  // Finishes a partial window. Returns nothing for an empty one. When bound, it is a round that
  // every rank makes, and the window is empty only if it is so on all of them.
  absl::StatusOr<std::optional<WindowResult>> Flush();

  // Discards the window.
  void Reset();

  int64_t microbatches() const;  // In the window.
  AccumulatorStats stats() const;

  // Each GPU and stream on which it works now.
  std::span<const Place> gpu_places() const;

  // Keeps allocated the memory of a view that a result or the reduction has just been given.
  std::shared_ptr<void> Hold(const TensorView& view) const;

  // The window, the statistics and the history of spikes. Each rank has a file of its own. Restore
  // refuses one that does not fit this accumulator, and then changes nothing. When bound it is a
  // round, in which all ranks restore the newest save that they all have, or none restores
  // anything. Save is no round, and keeps earlier files beside `path` for that
  // (docs/reference/formats.md).
  absl::Status Save(const std::filesystem::path& path) const;
  absl::Status Restore(const std::filesystem::path& path);

 private:
  friend class worker::Accumulation;
  explicit Accumulator(std::shared_ptr<worker::Accumulation> accumulation)
      : accumulation_(std::move(accumulation)) {}

  std::shared_ptr<worker::Accumulation> accumulation_;
};

}  // namespace gradcoord
