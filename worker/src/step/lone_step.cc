#include "gradcoord/worker/lone_step.h"

#include <cmath>
#include <string>

#include <algorithm>
#include "gradcoord/client/options.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/text.h"
#include "gradcoord/kernels/backends.h"
#include "gradcoord/kernels/extents.h"
#include "gradcoord/kernels/threads.h"

namespace gradcoord {
namespace {

using Problem = std::optional<std::string>;

Problem CheckGradients(std::span<const Gradient> gradients, const StepSettings& settings) {
  kernels::Extents written;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const Gradient& gradient = gradients[i];
    const TensorView& view = gradient.values;
    const char* problem = nullptr;
    if (gradient.out) {
      problem = " has an `out` buffer, which needs a layout";
    } else if (view.size > 0 && view.data == nullptr) {
      problem = " has a null pointer";
    } else if (gradient.write && view.dtype == DType::kFloat16 && settings.loss_scale != 1) {
      problem = " is float16, and unscaling it in place would lose what the loss scale saved";
    }
    if (problem != nullptr) return "the gradient of " + Quote(gradient.name) + problem;
    if (gradient.write) written.Add(view, i);
  }
  const auto pair = written.FindOverlap();
  if (!pair) return std::nullopt;
  return "the gradients of " + Quote(gradients[pair->first].name) + " and " +
         Quote(gradients[pair->second].name) + " overlap in memory. Give a tied parameter once";
}

}  // namespace

LoneStep::LoneStep(int threads)
    : backend_(std::make_unique<kernels::Backends>(threads > 0 ? threads
                                                               : kernels::ThreadShare(1, 1))) {}

absl::StatusOr<StepResult> LoneStep::Clip(std::span<const Gradient> gradients,
                                          const StepSettings& settings) {
  StepSettings used = settings;
  used.loss_replicas = 1;
  used.divisor.reset();
  Problem problem = CheckSettings(used);
  if (!problem) problem = CheckGradients(gradients, used);
  if (problem) return ToStatus({ErrorKind::kArgument, *problem, {0}});
  Reserve(gradients.size());
  return Run(gradients, nullptr, used);
}

void LoneStep::Reserve(size_t gradients) {
  views_.reserve(gradients);
  tasks_.reserve(gradients);
  if (stats_.size() < gradients) stats_.resize(gradients);
  totals_.SquaresFor(1);
}

absl::StatusOr<StepResult> LoneStep::Run(std::span<const Gradient> gradients,
                                         const LossTotals* loss, const StepSettings& settings) {
  views_.clear();
  tasks_.clear();
  for (const Gradient& gradient : gradients) {
    views_.push_back(gradient.values);
    if (gradient.write) tasks_.push_back({gradient.values, gradient.values});
  }
  const auto stats = std::span(stats_).first(views_.size());
  if (auto error = backend_->Measure(views_, stats)) {
    return ToStatus({error->kind, error->message, {0}});
  }
  ExactSum& squares = totals_.SquaresFor(1);
  squares.Clear();
  totals_.maximum = 0;
  std::string_view nonfinite;  // The first that is, if any is.
  for (size_t i = 0; i < stats.size(); ++i) {
    if (std::isfinite(totals_.maximum)) nonfinite = gradients[i].name;
    totals_.maximum = Maximum(totals_.maximum, stats[i].maximum);
    squares.Add(stats[i].squares);
  }

  StepResult result = ResolveStep(totals_, loss, settings);
  if (!result.finite) {
    result.nonfinite_ranks = {0};
    result.nonfinite_partition = nonfinite;
  } else if (auto error = backend_->Scale(tasks_, result.factor)) {
    return ToStatus(*error);
  }
  return result;
}

absl::StatusOr<std::optional<int>> ThreadsOverride(ErrorKind refusal) {
  constexpr int kMaxThreads = 1024;
  const std::string text = Variable("GRADCOORD_THREADS");
  if (text.empty()) return std::optional<int>();
  const std::optional<int> threads = ParseInt(text);
  if (threads && *threads >= 1 && *threads <= kMaxThreads) return threads;
  return ToStatus({refusal, "GRADCOORD_THREADS is " + Quote(text) + "; it must be from 1 to " +
                                std::to_string(kMaxThreads)});
}

absl::StatusOr<int> LoneThreads() {
  const absl::StatusOr<std::optional<int>> chosen = ThreadsOverride(ErrorKind::kArgument);
  if (!chosen.ok()) return chosen.status();
  const int ranks = std::max(ParseInt(Variable("LOCAL_WORLD_SIZE")).value_or(1), 1);
  return chosen->value_or(kernels::ThreadShare(ranks, ranks));
}

}  // namespace gradcoord
