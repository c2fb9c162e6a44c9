#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/core/step.h"
#include "gradcoord/kernels/queued_passes.h"

namespace gradcoord {

namespace worker {
class LayoutStep;
class QueuedRound;
struct Context;
}  // namespace worker

// A number, or its address on the step's device. That is read when the stream gets to the step.
template <typename Number>
using Late = std::variant<Number, const Number*>;

// A queued step's loss, of which the host need not know all.
struct QueuedLoss {
  // At weight 0 its sum is left out, as that may be NaN.
  struct Microbatch {
    Late<double> loss_sum = 0.0;
    Late<double> weight = 0.0;
    Late<int64_t> count = int64_t{0};
    int64_t number = 0;  // In the window, for StepResult::origin.
    std::string term;    // As for LossTotals::AddTerm. A microbatch has one of these for each term.
  };

  // A pipeline stage's output, as for OriginSearch::NoteActivations if it is not finite.
  struct Activations {
    Late<double> largest;
    int64_t microbatch = 0;
    int stage = 0;
  };

  // The step is an ArgumentError unless `value` is `expected`.
  struct Condition {
    Late<double> value;
    double expected = 0;
    std::string problem;  // The value takes the place of "{}".
  };

  LossTotals totals;  // The microbatches are added to these.
  std::vector<Microbatch> microbatches;
  std::vector<Activations> activations;
  std::vector<Condition> conditions;
};

struct QueueOptions {
  // Room for a StepScalars, which the step fills. Its device and stream are the step's; without
  // it, those of the first gradient are.
  std::optional<TensorView> scalars;
  // Leaves the factor to an optimizer, as StepScalars::divisor. Gradients are then written only if
  // the step is not ok, if float32 cannot hold that divisor, or if there are limits by group, which
  // no one divisor serves. The divisor is then 1.
  bool fused = false;
};

// A step that its stream may not have reached yet. It may outlive its Layout, and dropping it
// leaves the step queued. Any thread may call it.
//
// The stream's wait always ends, and leaves zeros unless the step succeeded. An error, a peer's
// death, an interrupt or a lost coordinator fails the round as usual. Closing the job or dropping
// the layout gives the step 30 s, or the job's timeout if that is less, and `exit` gives it up at
// once. A forked child cannot wait for it.
class PendingStep {
 public:
  // Whether Wait would return at once. The write pass may still be to come.
  bool ready() const;

  // What the blocking call would have returned. Its error is then no longer the next step's.
  absl::StatusOr<StepResult> Wait() const;

  // If the stream has yet to reach the step, fails it on all ranks. Call it before you abort a
  // collective that the stream waits for, so that the step does not use what that leaves.
  void Cancel(const std::string& reason) const;

 private:
  friend class worker::LayoutStep;
  PendingStep(std::shared_ptr<worker::Context> context, std::shared_ptr<worker::QueuedRound> round)
      : context_(std::move(context)), round_(std::move(round)) {}

  std::shared_ptr<worker::Context> context_;
  std::shared_ptr<worker::QueuedRound> round_;
};

}  // namespace gradcoord
