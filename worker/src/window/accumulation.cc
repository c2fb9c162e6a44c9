#include "window/accumulation.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "context.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/text.h"

namespace gradcoord::worker {
namespace {

using Problem = std::optional<std::string>;

constexpr char kBusy[] = "a backward_sum is still in progress";

Problem CheckParts(const Accumulation::Parts& parts) {
  const AccumulatorOptions& options = parts.options;
  if (options.steps < 1) {
    return "steps is " + std::to_string(options.steps) + "; it must be positive";
  }
  if (options.dtype != DType::kFloat32 && options.dtype != DType::kFloat64) {
    return std::string("the type is ") + DTypeName(options.dtype) +
           "; it must be float32 or float64";
  }
  if (options.settings.divisor) return "divisor must not be set; `normalize` chooses it";
  if (Problem problem = CheckSettings(options.settings)) return problem;
  if (!parts.layout_step && options.settings.loss_replicas != 1)
    return "loss_replicas needs a layout";
  if (parts.reduction && !parts.reduction->reduce) return "the reduction has no function";
  return CheckShards(parts.inputs);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Accumulation>> Accumulation::Create(Parts parts) {
  std::shared_ptr<Accumulation> accumulation;
  Problem problem = CheckParts(parts);
  if (!problem) {
    accumulation = std::make_shared<Accumulation>(std::move(parts));
    problem = accumulation->Allocate();
  }
  if (problem) return ToStatus({ErrorKind::kArgument, "cannot make an accumulator: " + *problem});
  return accumulation;
}

Accumulation::Accumulation(Parts parts)
    : options_(std::move(parts.options)),
      step_(std::move(parts.layout_step)),
      reduction_(std::move(parts.reduction)),
      alone_(std::move(parts.alone)),
      binding_(std::move(parts.inputs)) {}

Problem Accumulation::Allocate() {
  const std::vector<Shard>& inputs = binding_.shards();
  Problem problem = PlaceSets(options_.place);
  window_.Clear();

  int index = 0;
  for (const Shard& input : inputs) input_index_.push_back(input.frozen ? -1 : index++);
  const size_t most = std::max(inputs.size(), reduced_.size());
  skipped_.reserve(most);
  staged_present_.resize(staged_.size());
  settled_.resize(input_sums().size());
  gradients_.reserve(most);
  absent_.reserve(most);
  add_tasks_.reserve(most);
  scale_tasks_.reserve(most);
  results_.reserve(most);
  if (alone_) alone_->Reserve(most);
  return problem;
}

Accumulation::Finished Accumulation::Step(std::span<const NamedTensor> gradients,
                                          const LossTotals& loss) {
  Problem problem = CheckRoom(loss);
  if (!problem) problem = Bind(gradients);
  if (problem) return Refuse(*problem);
  // When bound, other ranks' tokens reach this rank's tensors whatever its own weight.
  if (step_ || !loss.weight.IsZero()) {
    if (absl::Status status = AddMicrobatch(); !status.ok()) return status;
  } else if (auto error = ZeroNamed()) {
    return Refuse(error->message);
  }
  return Count(loss);
}

absl::StatusOr<BackwardResult> Accumulation::BackwardSum(
    const LocalLoss& loss, absl::FunctionRef<BackwardSignature> backward) {
  if (Problem problem = CheckLoss(loss.weight, loss.count)) return Refuse(*problem);
  LossTotals totals;
  // At weight 0 the sum is not backpropagated, so it is no part of the loss either.
  totals.Add(loss.weight == 0 ? 0 : loss.loss_sum, loss.weight, loss.count);
  if (Problem problem = CheckRoom(totals)) return Refuse(*problem);

  const bool weighted = !totals.weight.IsZero();
  BackwardResult result{loss.loss_sum, loss.weight, weighted || step_ != nullptr};
  if (weighted) result.mean = loss.loss_sum / loss.weight;
  absl::StatusOr<std::span<const NamedTensor>> gradients = std::span<const NamedTensor>();
  if (result.ran) {
    busy = true;
    const absl::Cleanup done = [this] { busy = false; };
    gradients =
        Guard("backward", [&] { return backward(weighted ? options_.settings.loss_scale : 0); });
  }
  if (!gradients.ok()) return PassOn("backward", gradients.status());
  Finished finished = result.ran ? Step(*gradients, totals) : Count(totals);
  if (!finished.ok()) return finished.status();
  result.window = *std::move(finished);
  return result;
}

Accumulation::Finished Accumulation::Flush() {
  if (busy) return Refuse(kBusy);
  if (!step_ && window_.totals.loss.microbatches == 0) return std::nullopt;
  return Finish();
}

absl::Status Accumulation::Restore(const std::filesystem::path& path) {
  if (busy) return Refuse(kBusy);
  absl::StatusOr<LoadedWindow> loaded = LoadWindow(path, kAccumulatorWindow, Form());
  const int64_t microbatches = loaded.ok() ? loaded->saved.loss().microbatches() : 0;
  if (microbatches > options_.steps) {
    loaded = loaded->file.Refuse("it holds " + std::to_string(microbatches) +
                                 " microbatches, and this accumulator's window takes " +
                                 std::to_string(options_.steps));
  }
  if (!loaded.ok()) {
    return step_ ? Refuse(std::string{loaded.status().message()}) : loaded.status();
  }
  if (step_) {
    // Sums that are already reduced hold every rank's microbatches, so their number must agree too.
    std::string moment = "restore after update " + std::to_string(loaded->totals.updates);
    if (!unreduced()) moment += " and microbatch " + std::to_string(microbatches);
    v1::Contribution barrier;
    barrier.mutable_barrier();
    absl::Status agreed = RunTagged(step_->channel(), std::move(barrier), moment).status();
    if (!agreed.ok()) return agreed;
  }
  const std::optional<Error> error = window_.Restore(*loaded);
  return error ? Refuse(error->message) : absl::OkStatus();
}

v1::SavedWindow Accumulation::Form() const {
  constexpr std::array kNormalizeNames = {"weight", "steps", "none"};
  v1::SavedWindow form;
  if (step_) {
    const Channel& channel = step_->channel();
    *form.mutable_layout() = DescribeLayout(channel.rank, channel.world_size, step_->shards());
  }
  form.set_dtype(DTypeName(options_.dtype));
  form.set_normalize(kNormalizeNames.at(static_cast<size_t>(options_.normalize)));
  form.set_loss_scale(options_.settings.loss_scale);
  form.set_unreduced(unreduced());
  for (size_t i = 0; i < window_.sums.size(); ++i) {
    v1::SavedWindow::Tensor& tensor = *form.add_tensors();
    tensor.set_name(window_.sums.name(i));
    tensor.set_elements(window_.sums.owned()[i].size);
  }
  return form;
}

Problem Accumulation::CheckRoom(const LossTotals& loss) const {
  if (busy) return kBusy;
  if (window_.totals.loss.microbatches == options_.steps) {
    return "the window is full, because finishing it failed; flush it again, or reset it";
  }
  return window_.totals.CheckRoom(loss);
}

absl::Status Accumulation::Refuse(const std::string& problem) const {
  if (step_) return FailRound(step_->channel(), ErrorKind::kArgument, problem);
  return ToStatus({ErrorKind::kArgument, problem, {0}});
}

absl::Status Accumulation::PassOn(const char* what, const absl::Status& status) const {
  return step_ ? Refuse(what + (" failed: " + Describe(status))) : status;
}

Problem Accumulation::Bind(std::span<const NamedTensor> gradients) {
  gradients_.clear();
  absent_.clear();
  for (const auto& [name, values] : gradients) {
    if (!values) {
      absent_.push_back(name);
    } else if (window_.sums.Overlaps(*values) || reduced_.Overlaps(*values) ||
               spare_.Overlaps(*values)) {
      return "the gradient of " + Quote(name) +
             " is in the accumulator's own memory; copy it first";
    } else {
      gradients_.push_back({name, *values});
    }
  }
  if (Problem problem = binding_.Bind(gradients_, /*unscaling=*/false)) return problem;
  if (Problem problem = binding_.CheckComplete(absent_)) return problem;
  // Alone, tensors that share a buffer are merely equal. In a layout they are a tied parameter.
  if (Problem problem = step_ ? binding_.FindOverlap() : std::nullopt) return problem;
  return MatchDevices();
}

// Adds the tensors that Bind accepted.
absl::Status Accumulation::AddMicrobatch() {
  std::optional<Error> error;
  if (!staging()) {
    error = AddInto(window_.sums, window_.present);
    return error ? Refuse(error->message) : absl::OkStatus();
  }
  staged_present_.assign(staged_.size(), false);
  if ((error = AddInto(staged_, staged_present_))) return Refuse(error->message);
  if (absl::Status status = Reduce(staged_, staged_present_, reduced_); !status.ok()) return status;
  add_tasks_.clear();
  for (size_t i = 0; i < reduced_.size(); ++i) {
    add_tasks_.push_back({reduced_.owned()[i], window_.sums.owned()[i], !window_.present[i]});
  }
  if ((error = backend().Add(add_tasks_))) return Refuse(error->message);
  window_.present.assign(window_.present.size(), true);
  return absl::OkStatus();
}

// A tensor's first gradient is copied in, which saves a pass that would only write zeros.
std::optional<Error> Accumulation::AddInto(const TensorSet& set, std::vector<bool>& present) {
  add_tasks_.clear();
  for (size_t i = 0; i < binding_.owned().size(); ++i) {
    const int index = input_index_[binding_.shard_indices()[i]];
    add_tasks_.push_back({binding_.owned()[i], set.owned()[index], !present[index]});
  }
  if (auto error = backend().Add(add_tasks_)) return error;
  for (const int shard : binding_.shard_indices()) present[input_index_[shard]] = true;
  return std::nullopt;
}

std::optional<Error> Accumulation::ZeroAbsent(const TensorSet& set,
                                              const std::vector<bool>& present) {
  scale_tasks_.clear();
  for (size_t i = 0; i < set.size(); ++i) {
    TensorView nothing = set.owned()[i];
    nothing.size = 0;  // So the whole target is padding.
    if (!present[i]) scale_tasks_.push_back({nothing, set.owned()[i]});
  }
  return backend().Scale(scale_tasks_, {});
}

// A weightless microbatch adds nothing, but the tensors that it gives do have a gradient.
std::optional<Error> Accumulation::ZeroNamed() {
  skipped_.assign(window_.sums.size(), true);
  for (const int index : binding_.shard_indices()) skipped_[index] = window_.present[index];
  if (auto error = ZeroAbsent(window_.sums, skipped_)) return error;
  for (const int index : binding_.shard_indices()) window_.present[index] = true;
  return std::nullopt;
}

absl::Status Accumulation::Reduce(const TensorSet& local, const std::vector<bool>& present,
                                  const TensorSet& shards) {
  if (auto error = ZeroAbsent(local, present)) return Refuse(error->message);
  const absl::Status status =
      Guard("the reduction", [&] { return reduction_->reduce(local.padded(), shards.padded()); });
  return status.ok() ? status : PassOn("the reduction", status);
}

Accumulation::Finished Accumulation::Count(const LossTotals& loss) {
  LossTotals& total = window_.totals.loss;
  // A weightless microbatch's sum counts where its gradient does, unless it is 0/0.
  if (!loss.weight.IsZero()) {
    total.sum.Add(loss.sum);
  } else if (step_) {
    total.sum.finite.Add(loss.sum.finite);
  }
  total.weight.Add(loss.weight);
  total.count += loss.count;
  window_.totals.AddMicrobatches(1);
  if (total.microbatches < options_.steps) return std::nullopt;
  return Finish();
}

Accumulation::Finished Accumulation::Finish() {
  StepSettings settings = options_.settings;
  const bool is_empty = window_.totals.loss.microbatches == 0;
  // An empty window has no number of steps, so that it cannot pass for another rank's one.
  if (!is_empty || options_.normalize != Normalize::kSteps) {
    settings.divisor = window_.totals.Divisor(options_.normalize);
  }
  // Always numbered, so that ranks cannot mix different windows.
  int64_t step = settings.step.value_or(1);
  if (window_.totals.updates == INT64_MAX ||
      __builtin_add_overflow(step, window_.totals.updates, &step)) {
    return Refuse("the step number would pass 2^63 - 1");
  }
  settings.step = step;

  // If every rank's window turns out empty, the last result must still be there.
  const bool use_spare = unreduced() && is_empty;
  if (use_spare && spare_.size() != reduced_.size()) {
    TensorSet spare;
    if (Problem problem = spare.Allocate(step_->shards(), options_.dtype, options_.place)) {
      return Refuse(*problem);
    }
    spare_ = std::move(spare);
  }
  const TensorSet& set = use_spare ? spare_ : unreduced() ? reduced_ : window_.sums;
  const bool never_ran =
      !step_ && window_.totals.loss.weight.IsZero() &&
      std::find(window_.present.begin(), window_.present.end(), true) == window_.present.end();
  if (unreduced()) {
    if (absl::Status status = Reduce(window_.sums, window_.present, set); !status.ok()) {
      return status;
    }
  } else if (never_ran) {
    if (auto error = ZeroAbsent(set, window_.present)) return Refuse(error->message);
  }
  const auto present = [&](size_t i) { return unreduced() || never_ran || window_.present[i]; };
  gradients_.clear();
  for (size_t i = 0; i < set.size(); ++i) {
    if (present(i)) gradients_.push_back({set.name(i), set.owned()[i]});
  }

  absl::StatusOr<StepResult> result =
      step_ ? step_->Run(v1::STEP_MODE_FINISH, gradients_, &window_.totals.loss, settings)
            : alone_->Run(gradients_, &window_.totals.loss, settings);
  if (!result.ok()) return result.status();
  if (result->microbatches == 0) return std::nullopt;
  results_.clear();
  for (size_t i = 0; i < set.size(); ++i) {
    results_.push_back({set.name(i), present(i) ? std::optional(set.owned()[i]) : std::nullopt});
  }
  if (use_spare) std::swap(reduced_, spare_);
  window_.totals.AddUpdate(result->norm, result->clipped);
  window_.Clear();
  return WindowResult{*std::move(result), results_};
}

}  // namespace gradcoord::worker
