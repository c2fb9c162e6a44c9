#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/kernels/backends.h"
#include "gradcoord/v1/round.pb.h"
#include "gradcoord/worker/channel.h"
#include "gradcoord/worker/layout.h"
#include "loss/shared_loss.h"
#include "step/binding.h"

namespace gradcoord::worker {

// A declared layout's step: the read pass, one round, and the write pass. A Layout owns it,
// with any Accumulator that is bound to that layout. It takes one call at a time, from any thread.
class LayoutStep {
 public:
  // `declared` has one weight for each compared shard.
  LayoutStep(Channel channel, std::vector<Shard> shards, const v1::Declared& declared);

  const Channel& channel() const { return channel_; }
  kernels::Backend& backend() { return backend_; }
  const std::vector<Shard>& shards() const { return binding_.shards(); }

  void VetoNextStep() { vetoes_ = true; }
  void ShareLoss(LossSharing sharing) { shared_loss_.emplace(channel_, std::move(sharing)); }

  // `loss` is given under STEP_MODE_FINISH.
  absl::StatusOr<StepResult> Run(v1::StepMode mode, std::span<const Gradient> gradients,
                                 const LossTotals* loss, const StepSettings& settings);

 private:
  // Adds what the read pass found to `step`.
  void Summarise(bool sketch, v1::Step& step);
  void ReportShardSums(v1::ShardSums& sums) const;

  Channel channel_;
  uint64_t layout_;
  Binding binding_;
  std::vector<int> slots_;  // Each shard's index among the compared ones, or -1.
  std::vector<uint64_t> sketch_weights_;
  kernels::Backends backend_;
  std::vector<kernels::TensorStats> stats_;  // One for each gradient of the last call, and spares.
  GradientTotals totals_;
  std::optional<SharedLoss> shared_loss_;
  bool vetoes_ = false;
};

}  // namespace gradcoord::worker
