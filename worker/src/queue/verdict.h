#pragma once

#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/kernels/backends.h"
#include "gradcoord/kernels/queued_passes.h"
#include "gradcoord/worker/layout.h"

// What a queued step makes of its outcome. Nothing here has state.
namespace gradcoord::worker {

// `fused` is that of QueueOptions.
kernels::Verdict VerdictOf(const absl::StatusOr<StepResult>& outcome, bool fused);

// Why `view` cannot hold a StepScalars, or nothing.
std::optional<std::string> CheckScalarsView(const TensorView& view);

// Whether `place` is on a GPU, and every buffer of the gradients is there and dense.
bool CanQueue(std::span<const Gradient> gradients, Place place);

}  // namespace gradcoord::worker
