#include "step/layout_step.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "context.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::worker {

LayoutStep::LayoutStep(Channel channel, std::vector<Shard> shards, const v1::Declared& declared)
    : channel_(std::move(channel)),
      layout_(declared.layout()),
      binding_(std::move(shards)),
      compared_(binding_.shards(), declared),
      backend_(threads()),
      stats_(binding_.shards().size()) {
  for (const Shard& shard : binding_.shards()) role_ += static_cast<uint32_t>(TotalElements(shard));
}

int LayoutStep::threads() const { return channel_.context->Threads(); }

absl::StatusOr<StepResult> LayoutStep::Run(v1::StepMode mode, std::span<const Gradient> gradients,
                                           const LossTotals* loss, const StepSettings& settings,
                                           Balance* balance) {
  unused_ = std::exchange(noted_unused_, {});
  absl::Cleanup unconfirmed = [&] { unused_.clear(); };
  const bool vetoes = std::exchange(vetoes_, false);
  const bool rehearses = std::exchange(rehearses_, false);
  const absl::Cleanup forget_origin = [&] {
    if (mode == v1::STEP_MODE_FINISH) origin_search->Clear();
  };
  if (vetoes) gradients = {};
  const bool writes = mode != v1::STEP_MODE_MEASURE;
  std::optional<std::string> problem = std::exchange(unwritten_, std::nullopt);
  if (!problem) problem = CheckSettings(settings);
  if (!problem && loss != nullptr) problem = CheckLoss(*loss);
  if (shared_loss_ && settings.loss_replicas != 1) {
    problem = "loss_replicas must be 1, because the layout already counts a shared loss once";
  }
  if (!problem) problem = binding_.Bind(gradients, writes && settings.loss_scale != 1);
  if (!problem) problem = binding_.FindOverlap();
  if (problem) return FailRound(channel_, ErrorKind::kArgument, *problem);
  const bool compares = settings.replica_check != ReplicaCheck::kOff;
  const std::span stats = std::span(stats_).first(gradients.size());
  const auto firsts = compares ? compared_.Firsts(binding_) : std::span<const int64_t>();
  if (auto error = backend_.Measure(binding_.owned(), stats, firsts)) {
    return FailRound(channel_, ErrorKind::kArgument, error->message);
  }

  v1::Contribution contribution;
  v1::Step& step = *contribution.mutable_step();
  step.set_mode(mode);
  step.set_layout(layout_);
  proto::Encode(settings, *step.mutable_settings());
  if (loss != nullptr) {
    const absl::StatusOr<LossTotals> part = shared_loss_ ? shared_loss_->Part(*loss) : *loss;
    if (!part.ok()) return part.status();
    proto::Encode(*part, *step.mutable_loss());
  }
  Summarise(step);
  ListUnused(step);
  if (compares) compared_.Summarise(binding_, stats, step);
  step.set_veto(vetoes);
  step.set_rehearsal(rehearses);
  if (writes && !rehearses) step.mutable_work()->set_role(role_);
  if (vetoes) step.set_maximum(std::nan(""));
  if (auto error = balance == nullptr
                       ? std::nullopt
                       : balance->Summarise(gradients, binding_.shard_indices(), binding_.owned(),
                                            *step.mutable_balance())) {
    return FailRound(channel_, ErrorKind::kArgument, error->message);
  }
  if (mode == v1::STEP_MODE_FINISH) origin_search->Summarise(step);
  const absl::StatusOr<v1::Result> reply =
      RunRound(channel_, std::move(contribution), [&](v1::ShardSums& sums) {
        sums.set_identical(identical_);
        if (compares) compared_.Itemise(binding_, gradients, stats, backend_, sums);
        if (balance != nullptr) balance->Itemise(sums);
      });
  if (!reply.ok()) return reply.status();

  std::optional<StepResult> result =
      reply->has_step() ? proto::Decode(reply->step()) : std::nullopt;
  if (!result) return MalformedReply("a step");
  if (shared_loss_ && result->warning.empty()) result->warning = shared_loss_->TakeWarning();
  std::move(unconfirmed).Cancel();
  std::erase_if(unused_, [&](const std::string& name) {
    return !std::ranges::binary_search(reply->step().unused(), sketch::HashName(name));
  });
  if (balance != nullptr && result->finite && result->maximum > 0) balance->Advance();
  if (balance != nullptr && result->origin) balance->CheckAllAgain();
  if (writes && result->finite) {
    if (auto error = backend_.Scale(binding_.tasks(), result->factor)) {
      unwritten_ = "it could not write its last step, which other ranks have: " + error->message;
      return ToStatus(*error);
    }
  }
  return *std::move(result);
}

void LayoutStep::Summarise(v1::Step& step) {
  for (CopiedSum& term : totals_.squares) term.sum.Clear();
  double maximum = 0;
  const std::span<const int> indices = binding_.shard_indices();
  for (size_t i = 0; i < indices.size(); ++i) {
    const Shard& shard = shards()[indices[i]];
    const kernels::TensorStats& stats = stats_[i];
    if (std::isfinite(maximum) && !std::isfinite(stats.maximum)) {
      step.set_nonfinite_partition(shard.name);
    }
    maximum = Maximum(maximum, stats.maximum);
    totals_.SquaresFor(shard.replicas).Add(stats.squares);
  }
  step.set_maximum(maximum);
  for (const CopiedSum& term : totals_.squares) {
    v1::Step::Squares& squares = *step.add_squares();
    squares.set_replicas(term.copies);
    proto::Encode(term.sum, *squares.mutable_sum());
  }
}

void LayoutStep::ListUnused(v1::Step& step) {
  if (unused_.empty()) return;
  std::unordered_set<std::string_view> zero(unused_.begin(), unused_.end());
  const std::span<const int> indices = binding_.shard_indices();
  for (size_t i = 0; i < indices.size(); ++i) {
    if (stats_[i].maximum != 0) zero.erase(shards()[indices[i]].name);
  }
  for (const Shard& shard : shards()) {
    if (!zero.contains(shard.name)) continue;
    step.add_unused(sketch::HashName(shard.name));
    step.add_unused_holders(shard.replicas * shard.shard_world);
  }
}

}  // namespace gradcoord::worker
