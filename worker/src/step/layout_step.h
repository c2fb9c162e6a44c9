#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/kernels/backends.h"
#include "gradcoord/v1/round.pb.h"
#include "gradcoord/worker/channel.h"
#include "gradcoord/worker/layout.h"
#include "loss/shared_loss.h"
#include "step/binding.h"
#include "step/compared_shards.h"

namespace gradcoord::worker {

// A declared layout's step: the read pass, one round, and the write pass. A Layout owns it,
// with any Accumulator that is bound to that layout. It takes one call at a time, from any thread.
class LayoutStep {
 public:
  // `declared` has weights for each compared shard.
  LayoutStep(Channel channel, std::vector<Shard> shards, const v1::Declared& declared);

  const Channel& channel() const { return channel_; }
  int threads() const;
  bool shares_loss() const { return shared_loss_.has_value(); }
  kernels::Backend& backend() { return backend_; }
  const std::vector<Shard>& shards() const { return binding_.shards(); }

  void VetoNextStep() { vetoes_ = true; }
  void RehearseNextStep() { rehearses_ = true; }
  void ShareLoss(LossSharing sharing) { shared_loss_.emplace(channel_, std::move(sharing)); }

  void ExpectIdenticalCopies() { identical_ = true; }
  void NoteUnused(std::vector<std::string> names) { noted_unused_ = std::move(names); }
  const std::vector<std::string>& unused() const { return unused_; }

  // `loss` is given under STEP_MODE_FINISH, and `balance` may be.
  absl::StatusOr<StepResult> Run(v1::StepMode mode, std::span<const Gradient> gradients,
                                 const LossTotals* loss, const StepSettings& settings,
                                 Balance* balance = nullptr);

  std::shared_ptr<Balance> callers_balance;  // From Layout::CheckBalance.
  const std::shared_ptr<OriginSearch> origin_search = std::make_shared<OriginSearch>();

 private:
  // These add what the read pass found to `step`.
  void Summarise(v1::Step& step);
  void ListUnused(v1::Step& step);

  Channel channel_;
  uint64_t layout_;
  Binding binding_;
  ComparedShards compared_;
  kernels::Backends backend_;
  std::vector<kernels::TensorStats> stats_;  // One for each gradient of the last call, and spares.
  GradientTotals totals_;
  std::optional<SharedLoss> shared_loss_;
  std::optional<std::string> unwritten_;  // Why the last write pass failed. The next step says so.
  uint32_t role_ = 0;  // Ranks with equal amounts of the model have the same work to do.
  bool vetoes_ = false;
  bool rehearses_ = false;
  bool identical_ = false;
  std::vector<std::string> noted_unused_;
  std::vector<std::string> unused_;
};

}  // namespace gradcoord::worker
