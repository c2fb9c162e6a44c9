#pragma once

#include <memory>
#include <span>
#include <vector>

#include <optional>
#include "absl/status/statusor.h"
#include "gradcoord/kernels/backend.h"
#include "gradcoord/worker/layout.h"

namespace gradcoord {

// The step of one process alone: no layout, no coordinator and no round. One call at a time.
class LoneStep {
 public:
  // On `threads` threads; 0 means all that it may use.
  explicit LoneStep(int threads = 0);

  // As Layout::Clip. Each gradient is a whole tensor with no `out`, and its name is only for
  // messages. Buffers that are written must not overlap.
  absl::StatusOr<StepResult> Clip(std::span<const Gradient> gradients,
                                  const StepSettings& settings = {});

 private:
  friend class worker::Accumulation;

  // After this, Run allocates nothing for so many gradients.
  void Reserve(size_t gradients);
  // The arguments have been checked. With a `loss`, as Layout::FinishTotals.
  absl::StatusOr<StepResult> Run(std::span<const Gradient> gradients, const LossTotals* loss,
                                 const StepSettings& settings);

  std::unique_ptr<kernels::Backend> backend_;
  std::vector<TensorView> views_;
  std::vector<kernels::ScaleTask> tasks_;
  std::vector<kernels::TensorStats> stats_;
  GradientTotals totals_;
};

// What GRADCOORD_THREADS asks for, if it is set. A bad value is an error of the kind `refusal`.
absl::StatusOr<std::optional<int>> ThreadsOverride(ErrorKind refusal);

// For work outside a job: that, or else this process's share of the cores among the launcher's
// LOCAL_WORLD_SIZE.
absl::StatusOr<int> LoneThreads();

}  // namespace gradcoord
