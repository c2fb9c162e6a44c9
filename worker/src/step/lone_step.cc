#include "gradcoord/worker/lone_step.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "gradcoord/client/options.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/check.h"
#include "gradcoord/core/text.h"
#include "gradcoord/kernels/threads.h"
#include "gradcoord/proto/convert.h"
#include "groups/parameter_groups.h"
#include "queue/verdict.h"

namespace gradcoord {
namespace {

using Problem = std::optional<std::string>;
using worker::ParameterGroups;

Problem CheckGradients(std::span<const Gradient> gradients, const StepSettings& settings,
                       kernels::Extents& written) {
  written.Clear();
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

// What the coordinator does for the groups of a layout.
void ResolveGroupsAlone(const ParameterGroups& groups, std::span<const int> indices,
                        std::span<const kernels::TensorStats> stats, const LossTotals* loss,
                        const StepSettings& settings, StepResult& result) {
  v1::GroupSums sums;
  groups.Summarise(settings, indices, stats, sums);
  GroupTotals totals = proto::EmptyTotals(sums);
  for (const v1::GroupSums::Sum& sum : sums.sums()) {
    GRADCOORD_CHECK(proto::AddTo(sum, totals.groups[sum.group()]));
  }
  const std::vector<double> norms = ResolveGroups(totals, loss, settings, result);
  GRADCOORD_CHECK(groups.Name(norms, result));
}

// It runs on a thread of CUDA's. `groups` and `indices` are given if the settings have limits.
kernels::Verdict DecideAlone(const kernels::QueuedPasses& passes, size_t tensors,
                             const StepSettings& settings, const ParameterGroups* groups,
                             std::span<const int> indices) {
  GradientTotals totals;
  ExactSum& squares = totals.SquaresFor(1);
  kernels::TensorStats stats;
  std::vector<kernels::TensorStats> kept;
  for (size_t i = 0; i < tensors; ++i) {
    passes.Stats(i, stats);
    totals.maximum = Maximum(totals.maximum, stats.maximum);
    squares.Add(stats.squares);
    if (groups != nullptr) kept.push_back(stats);
  }
  StepResult result = ResolveStep(totals, nullptr, settings);
  if (groups != nullptr) ResolveGroupsAlone(*groups, indices, kept, nullptr, settings, result);
  kernels::Verdict verdict = worker::VerdictOf(result, /*fused=*/false);
  if (!result.finite) {
    verdict.clears = false;
    verdict.factor = {
        std::isinf(result.norm) && (settings.max_norm || groups != nullptr) ? 0 : std::nan(""), 0};
  }
  return verdict;
}

}  // namespace

LoneStep::LoneStep(int threads)
    : backend_(std::make_unique<kernels::Backends>(threads > 0 ? threads
                                                               : kernels::ThreadShare(1, 1))) {}

absl::StatusOr<StepResult> LoneStep::Clip(std::span<const Gradient> gradients,
                                          const StepSettings& settings) {
  const absl::StatusOr<StepSettings> used = Check(gradients, settings);
  if (!used.ok()) return used.status();
  Reserve(gradients.size());
  return Run(gradients, nullptr, *used);
}

absl::StatusOr<bool> LoneStep::ClipAsync(std::span<const Gradient> gradients,
                                         const StepSettings& settings, const TensorView& scalars) {
  const Place place{scalars.device, scalars.stream};
  if (Problem problem = worker::CheckScalarsView(scalars)) {
    return ToStatus({ErrorKind::kArgument, *problem, {0}});
  }
  if (!settings.norms.empty() || settings.norms_by_partition || settings.skip) {
    return ToStatus({ErrorKind::kArgument,
                     "a lone clip that is queued has no result, so it cannot report norms or skip "
                     "spikes. Call Clip, or a Layout's ClipAsync",
                     {0}});
  }
  if (!worker::CanQueue(gradients, place)) return false;
  const absl::StatusOr<StepSettings> used = Check(gradients, settings);
  if (!used.ok()) return used.status();
  List(gradients);
  const ParameterGroups::Shared groups = used->limits.empty() ? nullptr : groups_;
  const std::vector<int> indices = groups ? IndicesOf(gradients) : std::vector<int>();
  const worker::GroupedTasks grouped =
      groups ? groups->Sort(indices, tasks_) : worker::GroupedTasks();
  const kernels::QueuedWork work{.place = place,
                                 .tensors = views_,
                                 .tasks = groups ? grouped.tasks : tasks_,
                                 .group_ends = grouped.ends,
                                 .scalars = static_cast<StepScalars*>(scalars.data),
                                 .decide = [tensors = views_.size(), own = *used, groups,
                                            indices](const kernels::QueuedPasses& passes) {
                                   return DecideAlone(passes, tensors, own, groups.get(), indices);
                                 }};
  std::shared_ptr<kernels::QueuedPasses> passes;
  std::optional<Error> error = backend_->OpenGpu();
  if (!error) error = backend_->gpu().QueueRead(work, passes);
  if (error) return ToStatus({error->kind, error->message, {0}});
  error = passes->QueueWrite();
  if (error) return ToStatus(*error);
  return true;
}

absl::StatusOr<StepSettings> LoneStep::Check(std::span<const Gradient> gradients,
                                             StepSettings settings) {
  settings.loss_replicas = 1;
  settings.divisor.reset();
  Problem problem = CheckSettings(settings);
  if (!problem) problem = CheckGradients(gradients, settings, written_);
  if (!problem) problem = ParameterGroups::CheckWritten(settings, gradients);
  if (problem) return ToStatus({ErrorKind::kArgument, *problem, {0}});
  if (!ParameterGroups::AreAskedFor(settings)) return settings;
  std::vector<std::string_view> names;
  for (const Gradient& gradient : gradients) names.push_back(gradient.name);
  if (absl::Status status = MatchGroups(settings, names); !status.ok()) return status;
  return settings;
}

absl::Status LoneStep::MatchGroups(const StepSettings& settings,
                                   std::span<const std::string_view> names) {
  if (groups_ && groups_->IsFor(settings) &&
      std::ranges::equal(names, grouped_, {}, {}, &Shard::name)) {
    return absl::OkStatus();
  }
  std::vector<Shard> shards;
  for (const std::string_view name : names) shards.push_back({std::string(name)});
  const auto matched = ParameterGroups::Match(settings, shards, {}, nullptr);
  if (!matched.ok()) return matched.status();
  groups_ = *matched;
  grouped_ = std::move(shards);
  return absl::OkStatus();
}

std::vector<int> LoneStep::IndicesOf(std::span<const Gradient> gradients) const {
  std::vector<int> indices;
  int next = 0;
  for (const Gradient& gradient : gradients) {
    while (grouped_.at(next).name != gradient.name) ++next;
    indices.push_back(next++);
  }
  return indices;
}

absl::Status LoneStep::SetSpikeHistory(SpikeHistory history) {
  if (Problem problem = CheckHistory(history)) return ToStatus({ErrorKind::kArgument, *problem});
  spikes_ = std::move(history);
  return absl::OkStatus();
}

void LoneStep::List(std::span<const Gradient> gradients) {
  views_.clear();
  tasks_.clear();
  for (const Gradient& gradient : gradients) {
    views_.push_back(gradient.values);
    if (gradient.write) tasks_.push_back({gradient.values, gradient.values});
  }
}

void LoneStep::Reserve(size_t gradients) {
  views_.reserve(gradients);
  tasks_.reserve(gradients);
  if (stats_.size() < gradients) stats_.resize(gradients);
  totals_.SquaresFor(1);
}

absl::StatusOr<StepResult> LoneStep::Run(std::span<const Gradient> gradients,
                                         const LossTotals* loss, const StepSettings& settings) {
  List(gradients);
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
  std::vector<int> indices;
  if (ParameterGroups::AreAskedFor(settings)) {
    indices = IndicesOf(gradients);
    ResolveGroupsAlone(*groups_, indices, stats, loss, settings, result);
  }
  if (settings.skip) ResolveSpike(*settings.skip, spikes_, result);
  if (!std::isfinite(result.loss)) result.origin = {.ranks = {0}, .place = Origin::Place::kLoss};
  if (!result.finite) {
    if (!result.origin) result.origin = {.ranks = {0}};
    result.origin->parameter = nonfinite;
    result.nonfinite_ranks = {0};
    result.nonfinite_partition = nonfinite;
    return result;
  }
  const std::optional<Error> error =
      result.limits.empty() ? backend_->Scale(tasks_, result.factor)
                            : groups_->Sort(indices, tasks_).Scale(*backend_, result.limits);
  if (error) return ToStatus(*error);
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
