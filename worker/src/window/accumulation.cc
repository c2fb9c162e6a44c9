#include "window/accumulation.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "context.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/text.h"

namespace gradcoord::worker {
namespace {

using Problem = std::optional<std::string>;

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

kernels::ScaleTask Zeroing(const TensorView& target) {
  return {kernels::Part(target, 0, 0), target};  // With no source, all of it is padding.
}

}  // namespace

absl::StatusOr<Accumulator> Accumulation::Create(Parts parts) {
  std::shared_ptr<Accumulation> accumulation;
  Problem problem = CheckParts(parts);
  if (!problem) {
    accumulation = std::make_shared<Accumulation>(std::move(parts));
    problem = accumulation->PlaceSets(accumulation->options_.place);
  }
  if (problem) return ToStatus({ErrorKind::kArgument, "cannot make an accumulator: " + *problem});
  if (absl::Status status = accumulation->MatchGroups(); !status.ok()) return status;
  return Accumulator(std::move(accumulation));
}

// A layout matches them in its first step, which is a round.
absl::Status Accumulation::MatchGroups() {
  if (!alone_ || !ParameterGroups::AreAskedFor(options_.settings)) return absl::OkStatus();
  std::vector<std::string_view> names;
  for (const Shard& input : binding_.shards()) names.push_back(input.name);
  return alone_->MatchGroups(options_.settings, names);
}

Accumulation::Accumulation(Parts parts)
    : options_(std::move(parts.options)),
      step_(std::move(parts.layout_step)),
      reduction_(std::move(parts.reduction)),
      alone_(std::move(parts.alone)),
      binding_(std::move(parts.inputs)) {
  int index = 0;
  for (const Shard& input : binding_.shards()) input_index_.push_back(input.frozen ? -1 : index++);
  settled_.resize(index);
  const size_t most = std::max(input_index_.size(), step_ ? step_->shards().size() : 0);
  gradients_.reserve(most);
  absent_.reserve(most);
  add_tasks_.reserve(most);
  scale_tasks_.reserve(most);
  results_.reserve(most);
  if (alone_) alone_->Reserve(most);
  if (reduction_) MakeBalance();
}

// Only where it is known whose inputs are summed, and which of their elements each shard gets.
void Accumulation::MakeBalance() {
  if (options_.settings.loss_replicas != 1 || step_->shares_loss()) return;
  std::unordered_map<std::string_view, int64_t> sizes;
  for (const Shard& input : binding_.shards()) {
    if (!input.frozen) sizes[input.name] = OwnedElements(input);
  }
  BalanceOptions options{.check = reduction_->balance_check};
  for (const Shard& shard : step_->shards()) {
    if (shard.frozen) continue;
    const auto size = sizes.find(shard.name);
    if (size == sizes.end()) return;
    const bool is_whole = size->second == TotalElements(shard) && !shard.elements;
    if (!is_whole && size->second != OwnedElements(shard)) return;
    // Other copies of it may be split at other places.
    if (shard.elements && shard.replicas > 1) return;
    const int64_t first = shard.elements ? 0 : FlatFirst(shard);
    input_firsts_[shard.name] = is_whole ? 0 : first;
    // The engine may compress.
    options.paths.push_back({.name = shard.name, .first = first, .narrowest = DType::kBFloat16});
  }
  if (options.paths.size() != sizes.size()) return;
  reductions_balance_ =
      std::make_unique<Balance>(step_->shards(), options, step_->threads(), step_->origin_search);
}

Balance* Accumulation::balance() const {
  return step_ && step_->callers_balance ? step_->callers_balance.get() : reductions_balance_.get();
}

absl::Status Accumulation::AddToBalance(const TensorSet& local) {
  if (!reductions_balance_ || step_->callers_balance) return absl::OkStatus();
  if (unreduced()) {
    reductions_balance_->ClearSums();  // A window may be reduced again.
  } else {
    step_->origin_search->Enter(static_cast<int64_t>(totals_.loss.microbatches));
  }
  for (size_t i = 0; i < local.size(); ++i) {
    const absl::Status added =
        reductions_balance_->Add(local.name(i), local.owned()[i], input_firsts_.at(local.name(i)));
    if (!added.ok()) return Refuse(std::string{added.message()});
  }
  return absl::OkStatus();
}

absl::StatusOr<TermWeights> Accumulation::AnnounceWeights(const TermWeights& weights) {
  if (busy) return Refuse(kBusy);
  if (options_.normalize != Normalize::kWeight) {
    return Refuse("weights can be announced only to an accumulator that normalizes by weight");
  }
  if (totals_.loss.microbatches > 0) {
    return Refuse("weights must be those of the whole window, but it has begun already");
  }
  if (Problem problem = CheckWeights(weights)) return Refuse(*problem);
  absl::StatusOr<TermWeights> total =
      step_ ? step_->round().TotalWeights(weights, options_.settings.loss_replicas) : weights;
  if (total.ok()) announced_ = {weights, *total};
  return total;
}

double Accumulation::Seed() const {
  const double scale = options_.settings.loss_scale;
  if (!announced_ || !announced_->total.contains("")) return scale;
  const double total = announced_->total.at("");
  return total > 0 ? scale / total : 0;
}

Accumulation::Finished Accumulation::Step(std::span<const NamedTensor> gradients,
                                          const LossTotals& loss) {
  Problem problem = CheckRoom(loss);
  if (!problem) problem = Bind(gradients);
  if (problem) return Refuse(*problem);
  // When bound, other ranks' tokens reach this rank's tensors whatever its own weight.
  const bool counts = step_ || !loss.weight.IsZero();
  absl::Status status = staging() ? AddReduced() : counts ? AddInto(sums_) : ZeroNamed();
  if (!status.ok()) return status;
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
    gradients = Guard("backward", [&] { return backward(weighted ? Seed() : 0); });
  }
  if (!gradients.ok()) return PassOn("backward", gradients.status());
  Finished finished = result.ran ? Step(*gradients, totals) : Count(totals);
  if (!finished.ok()) return finished.status();
  result.window = *std::move(finished);
  return result;
}

Accumulation::Finished Accumulation::Flush() {
  if (busy) return Refuse(kBusy);
  if (!step_ && totals_.loss.microbatches == 0) {
    announced_.reset();
    return std::nullopt;
  }
  return Finish();
}

void Accumulation::Reset() {
  sums_.Clear();
  totals_.loss.Clear();
  announced_.reset();
  if (step_) step_->origin_search->Clear();
  if (Balance* checked = balance()) checked->Clear();
}

Problem Accumulation::CheckRoom(const LossTotals& loss) const {
  if (busy) return kBusy;
  if (totals_.loss.microbatches == options_.steps) {
    return "the window is full, because finishing it failed; flush it again, or reset it";
  }
  if (!announced_ && !loss.terms.empty()) return CheckAnnounced(announced_, loss);
  return totals_.CheckRoom(loss);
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
    } else if (values->size > 0 && Hold(*values)) {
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

// Adds the tensors that Bind accepted. A tensor's first gradient is copied in, which saves a pass
// that would only write zeros.
absl::Status Accumulation::AddInto(TensorSet& set) {
  add_tasks_.clear();
  for (size_t i = 0; i < binding_.owned().size(); ++i) {
    const int index = input_index_[binding_.shard_indices()[i]];
    add_tasks_.push_back({binding_.owned()[i], set.owned()[index], !set.present[index]});
  }
  if (auto error = backend().Add(add_tasks_)) return Refuse(error->message);
  for (const int shard : binding_.shard_indices()) set.present[input_index_[shard]] = true;
  return absl::OkStatus();
}

// The same, but sums them across ranks first.
absl::Status Accumulation::AddReduced() {
  staged_.Clear();
  if (absl::Status status = AddInto(staged_); !status.ok()) return status;
  if (absl::Status status = Reduce(staged_, reduced_); !status.ok()) return status;
  add_tasks_.clear();
  for (size_t i = 0; i < reduced_.size(); ++i) {
    add_tasks_.push_back({reduced_.owned()[i], sums_.owned()[i], !sums_.present[i]});
  }
  if (auto error = backend().Add(add_tasks_)) return Refuse(error->message);
  sums_.present = reduced_.present;
  return absl::OkStatus();
}

// A weightless microbatch adds nothing, but the tensors that it gives do have a gradient.
absl::Status Accumulation::ZeroNamed() {
  scale_tasks_.clear();
  for (const int index : binding_.shard_indices()) {
    if (!sums_.present[index]) scale_tasks_.push_back(Zeroing(sums_.owned()[index]));
  }
  if (auto error = backend().Scale(scale_tasks_, {})) return Refuse(error->message);
  for (const int index : binding_.shard_indices()) sums_.present[index] = true;
  return absl::OkStatus();
}

absl::Status Accumulation::ZeroAbsent(const TensorSet& set) {
  scale_tasks_.clear();
  for (size_t i = 0; i < set.size(); ++i) {
    if (!set.present[i]) scale_tasks_.push_back(Zeroing(set.owned()[i]));
  }
  const std::optional<Error> error = backend().Scale(scale_tasks_, {});
  return error ? Refuse(error->message) : absl::OkStatus();
}

absl::Status Accumulation::Reduce(const TensorSet& local, TensorSet& shards) {
  if (absl::Status status = ZeroAbsent(local); !status.ok()) return status;
  // First, since a reduction may sum in place.
  if (absl::Status status = AddToBalance(local); !status.ok()) return status;
  shards.present.assign(shards.size(), true);
  const absl::Status status =
      Guard("the reduction", [&] { return reduction_->reduce(local.padded(), shards.padded()); });
  if (status.ok()) return absl::OkStatus();
  if (reductions_balance_) reductions_balance_->Skip();  // It counts what was never summed.
  return PassOn("the reduction", status);
}

Accumulation::Finished Accumulation::Count(const LossTotals& loss) {
  LossTotals& total = totals_.loss;
  // A weightless microbatch's sum counts where its gradient does, unless it is 0/0.
  if (!loss.weight.IsZero()) {
    total.sum.Add(loss.sum);
    if (step_ && loss.sum.nonfinite != 0) {
      step_->origin_search->NoteLoss(static_cast<int64_t>(total.microbatches));
    }
  } else if (step_) {
    total.sum.finite.Add(loss.sum.finite);
  }
  for (const auto& [name, term] : loss.terms) {
    total.terms[name].sum.Add(term.sum);
    total.terms[name].weight.Add(term.weight);
  }
  total.weight.Add(loss.weight);
  total.count += loss.count;
  totals_.AddMicrobatches(1);
  if (total.microbatches < options_.steps) return std::nullopt;
  return Finish();
}

Accumulation::Finished Accumulation::Finish() {
  StepSettings settings = options_.settings;
  const bool is_empty = totals_.loss.microbatches == 0;
  // An empty window has no number of steps, so that it cannot pass for another rank's one.
  if (!is_empty || options_.normalize != Normalize::kSteps) {
    settings.divisor = totals_.Divisor(options_.normalize);
  }
  // Always numbered, so that ranks cannot mix different windows.
  int64_t step = settings.step.value_or(1);
  if (totals_.updates == INT64_MAX || __builtin_add_overflow(step, totals_.updates, &step)) {
    return Refuse("the step number would pass 2^63 - 1");
  }
  settings.step = step;
  if (announced_) {
    if (Problem problem = CheckAnnounced(announced_, totals_.loss)) return Refuse(*problem);
    announced_->AddTermsTo(totals_.loss);
    settings.divisor = announced_->Divisor();
  }

  // If every rank's window turns out empty, the last result must still be there.
  const bool use_spare = unreduced() && is_empty;
  if (use_spare && spare_.size() != reduced_.size()) {
    TensorSet spare;
    if (Problem problem = spare.Allocate(step_->shards(), options_.dtype, options_.place)) {
      return Refuse(*problem);
    }
    spare_ = std::move(spare);
  }
  TensorSet& set = use_spare ? spare_ : unreduced() ? reduced_ : sums_;
  if (unreduced()) {
    if (absl::Status status = Reduce(sums_, set); !status.ok()) return status;
  } else if (!step_ && totals_.loss.weight.IsZero() && std::ranges::count(set.present, true) == 0) {
    // A window in which backward never ran has zeros.
    if (absl::Status status = ZeroAbsent(set); !status.ok()) return status;
    set.present.assign(set.size(), true);
  }
  gradients_.clear();
  for (size_t i = 0; i < set.size(); ++i) {
    if (set.present[i]) gradients_.push_back({set.name(i), set.owned()[i]});
  }

  if (step_ && announced_) step_->announced = announced_;
  absl::StatusOr<StepResult> result =
      step_ ? step_->Run(v1::STEP_MODE_FINISH, gradients_, &totals_.loss, settings, balance())
            : alone_->Run(gradients_, &totals_.loss, settings);
  if (!result.ok()) return result.status();
  if (result->microbatches == 0) {
    totals_.loss.terms.clear();
    announced_.reset();
    return std::nullopt;
  }
  results_.clear();
  for (size_t i = 0; i < set.size(); ++i) {
    results_.push_back(
        {set.name(i), set.present[i] ? std::optional(set.owned()[i]) : std::nullopt});
  }
  if (use_spare) std::swap(reduced_, spare_);
  totals_.AddUpdate(result->norm, result->clipped);
  Reset();
  return WindowResult{*std::move(result), results_};
}

}  // namespace gradcoord::worker
