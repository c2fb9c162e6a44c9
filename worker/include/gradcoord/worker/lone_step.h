#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/kernels/backends.h"
#include "gradcoord/kernels/extents.h"
#include "gradcoord/worker/layout.h"

namespace gradcoord {

namespace worker {
class ParameterGroups;
}  // namespace worker

// The step of one process alone: no layout, no coordinator and no round. One call at a time.
class LoneStep {
 public:
  // On `threads` threads; 0 means all that it may use.
  explicit LoneStep(int threads = 0);

  // As Layout::Clip. Each gradient is a whole tensor with no `out`, and its name is for messages
  // and for the patterns of norms and limits. Buffers that are written must not overlap.
  absl::StatusOr<StepResult> Clip(std::span<const Gradient> gradients,
                                  const StepSettings& settings = {});

  // The same, queued on the stream of `scalars`, which is a GPU's and has room for a StepScalars.
  // It does not wait, and a CUDA graph can capture it. As in torch's clip, a norm that is NaN or
  // infinite multiplies the gradients by NaN or zero. Returns false, and does nothing, unless all
  // gradients are on that stream. It applies limits by group, and refuses `norms` and `skip`, since
  // it has no result in which to report them.
  absl::StatusOr<bool> ClipAsync(std::span<const Gradient> gradients, const StepSettings& settings,
                                 const TensorView& scalars);

  // As those of a Layout.
  const SpikeHistory& spike_history() const { return spikes_; }
  absl::Status SetSpikeHistory(SpikeHistory history);

 private:
  friend class worker::Accumulation;

  // Checks the arguments of a clip, and returns the settings that it uses.
  absl::StatusOr<StepSettings> Check(std::span<const Gradient> gradients, StepSettings settings);
  // Matches the patterns to the names, unless both are those of the last call.
  absl::Status MatchGroups(const StepSettings& settings, std::span<const std::string_view> names);
  std::vector<int> IndicesOf(std::span<const Gradient> gradients) const;  // Among those names.
  void List(std::span<const Gradient> gradients);

  // After this, Run allocates nothing for so many gradients.
  void Reserve(size_t gradients);
  // The arguments have been checked. With a `loss`, as Layout::FinishTotals. If the settings
  // have groups, those have been matched to names among which the gradients' come in order.
  absl::StatusOr<StepResult> Run(std::span<const Gradient> gradients, const LossTotals* loss,
                                 const StepSettings& settings);

  std::unique_ptr<kernels::Backends> backend_;
  kernels::Extents written_;
  std::vector<TensorView> views_;
  std::vector<kernels::ScaleTask> tasks_;
  std::vector<kernels::TensorStats> stats_;
  GradientTotals totals_;
  std::shared_ptr<const worker::ParameterGroups> groups_;
  std::vector<Shard> grouped_;  // The names that `groups_` were matched to.
  SpikeHistory spikes_;
};

// What GRADCOORD_THREADS asks for, if it is set. A bad value is an error of the kind `refusal`.
absl::StatusOr<std::optional<int>> ThreadsOverride(ErrorKind refusal);

// For work outside a job: that, or else this process's share of the cores among the launcher's
// LOCAL_WORLD_SIZE.
absl::StatusOr<int> LoneThreads();

}  // namespace gradcoord
