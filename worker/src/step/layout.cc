#include "gradcoord/worker/layout.h"

#include <utility>

#include "context.h"
#include "gradcoord/client/status.h"
#include "step/layout_step.h"

namespace gradcoord {
namespace {

// Settings that a call does not use are reset, so that ranks need not agree on them.
StepSettings WithoutLoss(StepSettings settings) {
  settings.loss_replicas = 1;
  settings.divisor.reset();
  return settings;
}

}  // namespace

const std::vector<Shard>& Layout::shards() const { return step_->shards(); }

absl::StatusOr<StepResult> Layout::Measure(std::span<const Gradient> gradients,
                                           const StepSettings& settings) {
  StepSettings used = WithoutLoss(settings);
  used.max_norm.reset();
  used.epsilon = 0;
  used.limits.clear();
  used.skip.reset();
  return step_->Run(v1::STEP_MODE_MEASURE, gradients, nullptr, used);
}

absl::StatusOr<StepResult> Layout::Clip(std::span<const Gradient> gradients,
                                        const StepSettings& settings) {
  return step_->Run(v1::STEP_MODE_CLIP, gradients, nullptr, WithoutLoss(settings));
}

absl::StatusOr<PendingStep> Layout::ClipAsync(std::span<const Gradient> gradients,
                                              const StepSettings& settings,
                                              const QueueOptions& options) {
  return step_->Queue(v1::STEP_MODE_CLIP, gradients, nullptr, WithoutLoss(settings), options);
}

absl::StatusOr<StepResult> Layout::FinishStep(std::span<const Gradient> gradients,
                                              const LocalLoss& loss, const StepSettings& settings) {
  if (auto problem = CheckLoss(loss.weight, loss.count)) {
    if (step_->callers_balance) step_->callers_balance->Clear();
    step_->origin_search->Clear();
    ForgetWeights();
    return worker::FailRound(step_->channel(), ErrorKind::kArgument, *problem);
  }
  LossTotals totals;
  totals.Add(loss.loss_sum, loss.weight, loss.count);
  return FinishTotals(gradients, totals, settings);
}

absl::StatusOr<StepResult> Layout::FinishTotals(std::span<const Gradient> gradients,
                                                const LossTotals& loss,
                                                const StepSettings& settings) {
  Balance* balance = step_->callers_balance.get();
  auto result = step_->Run(v1::STEP_MODE_FINISH, gradients, &loss, settings, balance);
  if (balance != nullptr) balance->Clear();
  return result;
}

absl::StatusOr<PendingStep> Layout::FinishStepAsync(std::span<const Gradient> gradients,
                                                    const QueuedLoss& loss,
                                                    const StepSettings& settings,
                                                    const QueueOptions& options) {
  Balance* balance = step_->callers_balance.get();
  auto pending = step_->Queue(v1::STEP_MODE_FINISH, gradients, &loss, settings, options, balance);
  if (balance != nullptr) balance->Clear();
  return pending;
}

absl::StatusOr<double> Layout::AnnounceWeight(double weight, int loss_replicas) {
  absl::StatusOr<TermWeights> total = AnnounceWeights({{"", weight}}, loss_replicas);
  if (!total.ok()) return total.status();
  return (*total)[""];
}

absl::StatusOr<TermWeights> Layout::AnnounceWeights(const TermWeights& weights, int loss_replicas) {
  ForgetWeights();
  absl::StatusOr<TermWeights> total = step_->round().TotalWeights(weights, loss_replicas);
  if (total.ok()) step_->announced = {weights, *total};
  return total;
}

void Layout::ForgetWeights() { step_->announced.reset(); }

void Layout::SetAliases(Aliases aliases) { step_->SetAliases(std::move(aliases)); }

SpikeHistory Layout::spike_history() const { return step_->spike_history(); }

absl::Status Layout::SetSpikeHistory(SpikeHistory history) {
  if (auto problem = CheckHistory(history)) return ToStatus({ErrorKind::kArgument, *problem});
  step_->SetSpikeHistory(std::move(history));
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Balance>> Layout::CheckBalance(const BalanceOptions& options) {
  if (auto problem = Balance::Check(shards(), options)) {
    return ToStatus({ErrorKind::kArgument, *problem});
  }
  step_->round();  // A queued step uses the last one.
  step_->callers_balance =
      std::make_shared<Balance>(shards(), options, step_->threads(), step_->origin_search);
  return step_->callers_balance;
}

void Layout::ExpectIdenticalCopies() { step_->round().ExpectIdenticalCopies(); }

void Layout::NoteUnused(std::vector<std::string> names) { step_->notes.unused = std::move(names); }

const std::vector<std::string>& Layout::unused() const { return step_->round().unused(); }

void Layout::VetoNextStep() { step_->notes.vetoes = true; }

void Layout::RehearseNextStep() { step_->notes.rehearses = true; }

const std::shared_ptr<OriginSearch>& Layout::origin_search() const { return step_->origin_search; }

void Layout::ShareLoss(LossSharing sharing) { step_->round().ShareLoss(std::move(sharing)); }

}  // namespace gradcoord
