#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/core/shard.h"
#include "gradcoord/core/step.h"
#include "gradcoord/kernels/tensor_view.h"
#include "gradcoord/worker/balance.h"
#include "gradcoord/worker/loss.h"
#include "gradcoord/worker/origin_search.h"
#include "gradcoord/worker/pending_step.h"

namespace gradcoord {

namespace worker {
class Accumulation;
class LayoutStep;
}  // namespace worker

// A shard's gradient. Leave out a shard that has none.
struct Gradient {
  std::string_view name;
  TensorView values;  // The owned elements, then any padding up to Slots(shard).
  // A float32 or float64 buffer to write instead of `values`, under the same rule for its length.
  std::optional<TensorView> out;
  // If false it is only read, and the caller applies StepResult::factor, as a fused optimizer can.
  bool write = true;
  // If its elements are not in row-major order, any number that tells that order from others.
  uint32_t order = 0;
  // If `row_length` is not 0 it is sparse. The owned elements are rows of that length, and `values`
  // has only those that `rows` lists, in ascending order. The list is in the CPU's memory.
  int64_t row_length = 0;
  std::span<const int64_t> rows;
};

// Other names of partitions, by the name that each was declared with.
using Aliases = std::map<std::string, std::vector<std::string>>;

// Which ranks work on one batch and so report the same loss, as tensor-parallel ranks do.
struct LossSharing {
  int first = 0;  // The one of them whose loss counts, by its place in the group. It names itself.
  std::string advice = "Give them the same batch";  // Ends the error, if their losses differ.
  std::string warning_if_equal;  // If given, it is the warning when two sets report the same loss.
};

// The shards that a group has declared. Each call is one round of that group, and one round trip
// while copies are equal. After an error, or if any value is not finite, no rank has written
// anything. One call at a time.
//
// Every step compares the copies of a partition. One with no gradient counts as zeros. Their
// distance is exact as far as their norms differ, and the rest is estimated to about 18%.
// Differences under 1e-6 of the global norm are ignored. Only norms are compared between copies in
// different memory orders, and between those that have both their own `elements` and different
// shard_worlds. Under kWarn, copies are compared at most once in 100 steps.
class Layout {
 public:
  Layout(Layout&&) = default;
  Layout& operator=(Layout&&) = default;

  const std::vector<Shard>& shards() const;

  // The global norm. Writes nothing, and ignores max_norm, epsilon, limits and skip.
  absl::StatusOr<StepResult> Measure(std::span<const Gradient> gradients,
                                     const StepSettings& settings = {});

  // Measures, then multiplies by coefficient / loss_scale.
  absl::StatusOr<StepResult> Clip(std::span<const Gradient> gradients,
                                  const StepSettings& settings = {});

  // Totals the loss and measures, then multiplies by coefficient / (weight * loss_scale).
  absl::StatusOr<StepResult> FinishStep(std::span<const Gradient> gradients, const LocalLoss& loss,
                                        const StepSettings& settings = {});

  // The same, with the exact totals of ReduceTerms, or with a loss that has terms.
  absl::StatusOr<StepResult> FinishTotals(std::span<const Gradient> gradients,
                                          const LossTotals& loss,
                                          const StepSettings& settings = {});

  // Clip and FinishTotals, queued on a GPU's stream, which waits for the round while the host goes
  // on. Checks, bits and errors are the same, but a step that fails or is not ok leaves zeros.
  // Unless all buffers are dense and on that one stream, the step is over when the call returns.
  // So it is on a card that drives a display, whose driver would kill a stream that waits.
  //
  // Any later round of the job first waits for this one, the layout's next step included. If this
  // step's error was never taken from Wait, that next step fails on all ranks, and returns it.
  absl::StatusOr<PendingStep> ClipAsync(std::span<const Gradient> gradients,
                                        const StepSettings& settings = {},
                                        const QueueOptions& options = {});
  absl::StatusOr<PendingStep> FinishStepAsync(std::span<const Gradient> gradients,
                                              const QueuedLoss& loss,
                                              const StepSettings& settings = {},
                                              const QueueOptions& options = {});

  // For a trainer that knows this rank's `weight` before backward: one round, which returns the
  // step's total. Divide each loss by that. The next step that has a loss does not divide again, so
  // it writes nothing unless it is clipped. It fails unless this rank's loss has that weight.
  absl::StatusOr<double> AnnounceWeight(double weight, int loss_replicas = 1);

  // The same for a loss of several terms. Backpropagate the sum of the terms, each divided by its
  // total, and leave out any whose total is 0. Report their undivided sums by LossTotals::AddTerm.
  //
  // A rank may leave out terms in which it has no weight, but some rank must name them all.
  // Otherwise it is an ArgumentError, which says who named what.
  absl::StatusOr<TermWeights> AnnounceWeights(const TermWeights& weights, int loss_replicas = 1);

  // Withdraws what was announced, for a step that is given up. It is not a round.
  void ForgetWeights();

  // The patterns of norms and limits also match these names, such as the other paths to a tied
  // parameter. What matches on one holder counts on all. Every member calls it, or none, if any has
  // made a step with groups. It is not a round.
  void SetAliases(Aliases aliases);

  // What StepSettings::skip judges by, for a checkpoint. All ranks have the same after each such
  // step. A layout that is declared again in a later epoch of the job takes it over by itself.
  // Setting it is not a round, and is an ArgumentError if it is malformed.
  SpikeHistory spike_history() const;
  absl::Status SetSpikeHistory(SpikeHistory history);

  // This rank's next step reads no gradient, and no rank writes any. All get a result that is not
  // `finite`, with this rank in `vetoed_by`. It is no error, and the coordinator counts no step.
  void VetoNextStep();

  // The next step only tries its settings, and the coordinator counts none. Every member calls it.
  void RehearseNextStep();

  // Takes what this rank meets before the sum, for the `origin` of the next FinishStep. A Balance
  // and an Accumulator tell it what they see.
  const std::shared_ptr<OriginSearch>& origin_search() const;

  // From now on a shared loss counts once, in place of `loss_replicas`. The first three steps that
  // have weight take one more round, and fail with a LayoutError if the ranks' losses differ. Every
  // member calls it, or none. It is not a round.
  void ShareLoss(LossSharing sharing);

  // From now on FinishStep checks that the gradients are those that backward produced, which the
  // caller adds to this. Every member calls it, or nothing is checked. It is not a round.
  absl::StatusOr<std::shared_ptr<Balance>> CheckBalance(const BalanceOptions& options = {});

  // Says that one engine sums all copies, so that they have the same bits. A difference within the
  // tolerance is then a warning. Every member calls it, or none. It is not a round.
  void ExpectIdenticalCopies();

  // Names shards to which this rank's backward gave nothing, though an engine may have given them
  // zeros. After the next step, `unused` has those that every holder named and that are zero here.
  void NoteUnused(std::vector<std::string> names);
  const std::vector<std::string>& unused() const;

  // Writes this rank's shards, for Group::RestoreLayout. It is not a round.
  absl::Status Save(const std::filesystem::path& path) const;

 private:
  friend class Accumulator;
  friend class Group;
  explicit Layout(std::shared_ptr<worker::LayoutStep> step) : step_(std::move(step)) {}

  std::shared_ptr<worker::LayoutStep> step_;
};

}  // namespace gradcoord
