#include "step/step_round.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "context.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::worker {

StepRound::StepRound(Channel channel, const Binding& binding, const v1::Declared& declared)
    : channel_(std::move(channel)),
      binding_(binding),
      layout_(declared.layout()),
      compared_(binding.shards(), declared) {
  for (const Shard& shard : binding.shards()) role_ += static_cast<uint32_t>(TotalElements(shard));
}

absl::StatusOr<TermWeights> StepRound::TotalWeights(const TermWeights& own, int loss_replicas) {
  std::optional<std::string> problem = CheckCall({.settings = {.loss_replicas = loss_replicas}});
  if (!problem) problem = CheckWeights(own);
  if (problem) return FailRound(channel_, ErrorKind::kArgument, *problem);
  TermWeights weights = own;
  if (shared_loss_ && !shared_loss_->counts_here()) {
    for (auto& [name, weight] : weights) weight = 0;
  }
  v1::Contribution contribution;
  proto::Encode(weights, *contribution.mutable_announce_weights());
  const absl::StatusOr<v1::Result> reply = RunRound(channel_, std::move(contribution));
  if (!reply.ok()) return reply.status();
  if (!reply->has_weights() || proto::Decode(reply->weights(), weights)) {
    return MalformedReply("announce_weights");
  }
  for (auto& [name, weight] : weights) weight /= loss_replicas;
  return weights;
}

SpikeHistory& StepRound::spikes() {
  if (!spikes_) {
    spikes_ = channel_.context->TakeSpikeHistory(channel_.group, channel_.epoch.value_or(0));
  }
  return *spikes_;
}

std::optional<std::string> StepRound::CheckCall(const StepCall& call) const {
  if (shared_loss_ && call.settings.loss_replicas != 1) {
    return "loss_replicas must be 1, because the layout already counts a shared loss once";
  }
  if (call.announced && call.settings.divisor.value_or(1) != 1) {
    return "divisor must not be set, because the gradients are divided by the announced weights";
  }
  return CheckSettings(call.settings);
}

std::optional<std::string> StepRound::CheckLossOf(const StepCall& call) {
  if (call.loss == nullptr) return std::nullopt;
  if (auto problem = CheckLoss(*call.loss)) return problem;
  return CheckAnnounced(call.announced, *call.loss);
}

void StepRound::Describe(const StepCall& call, v1::Step& step) const {
  step.set_mode(call.mode);
  step.set_layout(layout_);
  proto::Encode(call.settings, *step.mutable_settings());
  step.set_veto(call.notes.vetoes);
  step.set_rehearsal(call.notes.rehearses);
  if (call.mode != v1::STEP_MODE_MEASURE && !call.notes.rehearses) {
    step.mutable_work()->set_role(role_);
  }
}

v1::Step StepRound::Stamp(const StepCall& call) const {
  v1::Step step;
  Describe(call, step);
  channel_.context->connection->Stamp(step);
  return step;
}

absl::StatusOr<StepResult> StepRound::Run(const StepCall& call, ComparedShards::Stats stats,
                                          ComparedShards::Project project) {
  v1::Contribution contribution;
  v1::Step& step = *contribution.mutable_step();
  if (call.stamped != nullptr) {
    step = *call.stamped;
  } else {
    Describe(call, step);
  }
  if (const LossTotals* loss = call.loss) {
    absl::StatusOr<LossTotals> part = shared_loss_ ? shared_loss_->Part(*loss) : *loss;
    if (!part.ok()) return part.status();
    if (call.announced) call.announced->AddTermsTo(*part);
    proto::Encode(*part, *step.mutable_loss());
  }
  Summarise(stats, step);
  if (call.groups) {
    call.groups->Summarise(call.settings, binding_.shard_indices(), stats, *step.mutable_groups());
  }
  if (call.settings.skip) proto::Encode(spikes(), *step.mutable_spikes());
  ListUnused(call.notes, stats, step);
  const bool compares = call.settings.replica_check != ReplicaCheck::kOff;
  if (compares) compared_.Summarise(binding_, stats, step);
  if (call.notes.vetoes) step.set_maximum(std::nan(""));
  if (call.account != nullptr) {
    call.account->Summarise(*step.mutable_balance());
    call.account->FindOriginOnGpu(*call.origin);
  }
  if (call.origin != nullptr) call.origin->Summarise(step);
  const absl::StatusOr<v1::Result> reply =
      RunRound(channel_, std::move(contribution), [&](v1::ShardSums& sums) {
        sums.set_identical(identical_);
        if (compares) compared_.Itemise(binding_, stats, project, sums);
        if (call.account != nullptr) call.account->Itemise(sums);
      });
  if (!reply.ok()) return reply.status();

  std::optional<StepResult> result = reply->has_step() ? Read(call, reply->step()) : std::nullopt;
  if (!result) return MalformedReply("a step");
  if (shared_loss_ && result->warning.empty()) result->warning = shared_loss_->TakeWarning();
  for (const std::string& name : call.notes.unused) {
    if (std::ranges::binary_search(reply->step().unused(), sketch::HashName(name))) {
      unused_.push_back(name);
    }
  }
  return *std::move(result);
}

std::optional<StepResult> StepRound::Read(const StepCall& call, const v1::StepResult& reply) {
  std::optional<StepResult> result = proto::Decode(reply);
  if (!result) return std::nullopt;
  const std::span<const double> norms(reply.norms().data(), reply.norms().size());
  if (call.groups ? !call.groups->Name(norms, *result) : !result->limits.empty()) {
    return std::nullopt;
  }
  if (!call.settings.skip) return result;
  SpikeHistory history = proto::Decode(reply.spikes());
  if (!reply.has_spikes() || CheckHistory(history)) return std::nullopt;
  spikes() = std::move(history);
  return result;
}

void StepRound::Summarise(ComparedShards::Stats stats, v1::Step& step) {
  for (CopiedSum& term : totals_.squares) term.sum.Clear();
  double maximum = 0;
  for (size_t i = 0; i < stats.size(); ++i) {
    const Shard& shard = binding_.shards()[binding_.shard_indices()[i]];
    if (std::isfinite(maximum) && !std::isfinite(stats[i].maximum)) {
      step.set_nonfinite_partition(shard.name);
    }
    maximum = Maximum(maximum, stats[i].maximum);
    totals_.SquaresFor(shard.replicas).Add(stats[i].squares);
  }
  step.set_maximum(maximum);
  for (const CopiedSum& term : totals_.squares) {
    v1::Step::Squares& squares = *step.add_squares();
    squares.set_replicas(term.copies);
    proto::Encode(term.sum, *squares.mutable_sum());
  }
}

void StepRound::ListUnused(const StepNotes& notes, ComparedShards::Stats stats,
                           v1::Step& step) const {
  if (notes.unused.empty()) return;
  std::unordered_set<std::string_view> zero(notes.unused.begin(), notes.unused.end());
  for (size_t i = 0; i < stats.size(); ++i) {
    if (stats[i].maximum != 0) zero.erase(binding_.shards()[binding_.shard_indices()[i]].name);
  }
  for (const Shard& shard : binding_.shards()) {
    if (!zero.contains(shard.name)) continue;
    step.add_unused(sketch::HashName(shard.name));
    step.add_unused_holders(shard.replicas * shard.shard_world);
  }
}

}  // namespace gradcoord::worker
