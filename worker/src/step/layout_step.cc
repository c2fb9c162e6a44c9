#include "step/layout_step.h"

#include <cmath>
#include <utility>

#include "context.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::worker {

LayoutStep::LayoutStep(Channel channel, std::vector<Shard> shards, const v1::Declared& declared)
    : channel_(std::move(channel)),
      layout_(declared.layout()),
      binding_(std::move(shards)),
      sketch_weights_(declared.sketch_weights().begin(), declared.sketch_weights().end()),
      backend_(channel_.context->Threads()),
      stats_(binding_.shards().size()) {
  int compared = 0;
  for (const Shard& shard : binding_.shards()) {
    slots_.push_back(IsCompared(shard) ? compared++ : -1);
  }
}

absl::StatusOr<StepResult> LayoutStep::Run(v1::StepMode mode, std::span<const Gradient> gradients,
                                           const LossTotals* loss, const StepSettings& settings) {
  const bool vetoes = std::exchange(vetoes_, false);
  if (vetoes) gradients = {};
  const bool writes = mode != v1::STEP_MODE_MEASURE;
  std::optional<std::string> problem = CheckSettings(settings);
  if (!problem && loss != nullptr) problem = CheckLoss(*loss);
  if (shared_loss_ && settings.loss_replicas != 1) {
    problem = "loss_replicas must be 1, because the layout already counts a shared loss once";
  }
  if (!problem) problem = binding_.Bind(gradients, writes && settings.loss_scale != 1);
  if (!problem) problem = binding_.FindOverlap();
  if (problem) return FailRound(channel_, ErrorKind::kArgument, *problem);
  if (auto error = backend_.Measure(binding_.owned(), std::span(stats_).first(gradients.size()))) {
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
  Summarise(settings.replica_check != ReplicaCheck::kOff, step);
  step.set_veto(vetoes);
  if (vetoes) step.set_maximum(std::nan(""));
  const absl::StatusOr<v1::Result> reply = RunRound(
      channel_, std::move(contribution), [this](v1::ShardSums& sums) { ReportShardSums(sums); });
  if (!reply.ok()) return reply.status();

  std::optional<StepResult> result =
      reply->has_step() ? proto::Decode(reply->step()) : std::nullopt;
  if (!result) return MalformedReply("a step");
  if (shared_loss_ && result->warning.empty()) result->warning = shared_loss_->TakeWarning();
  if (writes && result->finite) {
    if (auto error = backend_.Scale(binding_.tasks(), result->factor)) return ToStatus(*error);
  }
  return *std::move(result);
}

void LayoutStep::Summarise(bool sketch, v1::Step& step) {
  for (CopiedSum& term : totals_.squares) term.sum.Clear();
  double maximum = 0;
  uint64_t word = 0;
  const std::span<const int> indices = binding_.shard_indices();
  for (size_t i = 0; i < indices.size(); ++i) {
    const Shard& shard = shards()[indices[i]];
    const kernels::TensorStats& stats = stats_[i];
    if (std::isfinite(maximum) && !std::isfinite(stats.maximum)) {
      step.set_nonfinite_partition(shard.name);
    }
    maximum = Maximum(maximum, stats.maximum);
    totals_.SquaresFor(shard.replicas).Add(stats.squares);
    if (const int slot = slots_[indices[i]]; sketch && slot >= 0) {
      word = sketch::Add(word,
                         sketch::Multiply(sketch_weights_[slot], sketch::Residue(stats.squares)));
    }
  }
  step.set_maximum(maximum);
  step.set_sketch(word);
  for (const CopiedSum& term : totals_.squares) {
    v1::Step::Squares& squares = *step.add_squares();
    squares.set_replicas(term.copies);
    proto::Encode(term.sum, *squares.mutable_sum());
  }
}

void LayoutStep::ReportShardSums(v1::ShardSums& sums) const {
  // A copy with no gradient keeps its zero.
  for (size_t slot = 0; slot < sketch_weights_.size(); ++slot) {
    sums.add_mantissas(0);
    sums.add_exponents(0);
  }
  const std::span<const int> indices = binding_.shard_indices();
  for (size_t i = 0; i < indices.size(); ++i) {
    const int slot = slots_[indices[i]];
    if (slot < 0) continue;
    const WideFloat squares = stats_[i].squares.Magnitude();
    sums.set_mantissas(slot, squares.mantissa());
    sums.set_exponents(slot, squares.exponent());
  }
}

}  // namespace gradcoord::worker
