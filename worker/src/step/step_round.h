#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/v1/round.pb.h"
#include "gradcoord/worker/channel.h"
#include "gradcoord/worker/origin_search.h"
#include "groups/parameter_groups.h"
#include "loss/announcement.h"
#include "loss/shared_loss.h"
#include "step/balance_account.h"
#include "step/binding.h"
#include "step/compared_shards.h"

namespace gradcoord::worker {

// What the caller has said of its next step, before the call.
struct StepNotes {
  bool vetoes = false;
  bool rehearses = false;
  std::vector<std::string> unused;
};

// One step's arguments, apart from its gradients.
struct StepCall {
  v1::StepMode mode;
  StepSettings settings;
  StepNotes notes;
  const LossTotals* loss = nullptr;         // Under STEP_MODE_FINISH, as is the origin,
  OriginSearch* origin = nullptr;           // and then
  const BalanceAccount* account = nullptr;  // this may be given.
  const v1::Step* stamped = nullptr;        // From StepRound::Stamp, if the step was queued.
  std::optional<Announcement> announced;    // Only under STEP_MODE_FINISH.
  ParameterGroups::Shared groups;           // If the settings have any, once they are matched.
};

// From what a read pass found to the step's result: the contribution, the round and its reply. It
// touches no tensor and no device, so a queued step runs it on the Relay's thread. A LayoutStep
// owns it, and one thread uses it at a time.
class StepRound {
 public:
  // `binding` outlives it. `declared` has weights for each compared shard.
  StepRound(Channel channel, const Binding& binding, const v1::Declared& declared);

  const Channel& channel() const { return channel_; }
  ComparedShards& compared() { return compared_; }

  bool shares_loss() const { return shared_loss_.has_value(); }
  void ShareLoss(LossSharing sharing) { shared_loss_.emplace(channel_, std::move(sharing)); }
  void ExpectIdenticalCopies() { identical_ = true; }

  // The round of Layout::AnnounceWeights.
  absl::StatusOr<TermWeights> TotalWeights(const TermWeights& own, int loss_replicas);

  // The first call takes it from the job, which keeps it from one epoch to the next.
  SpikeHistory& spikes();
  bool has_spikes() const { return spikes_ != nullptr; }

  // Why this rank must fail the round instead: for its settings, and for its loss.
  std::optional<std::string> CheckCall(const StepCall& call) const;
  static std::optional<std::string> CheckLossOf(const StepCall& call);

  // For a step that is run later, when its caller may have begun to report the next.
  v1::Step Stamp(const StepCall& call) const;

  // `stats` are those of the binding's gradients.
  absl::StatusOr<StepResult> Run(const StepCall& call, ComparedShards::Stats stats,
                                 ComparedShards::Project project);

  // Those of the notes' that the last Run has confirmed, until they are forgotten.
  const std::vector<std::string>& unused() const { return unused_; }
  void ForgetUnused() { unused_.clear(); }

 private:
  void Describe(const StepCall& call, v1::Step& step) const;

  // These add what the read pass found to `step`.
  void Summarise(ComparedShards::Stats stats, v1::Step& step);
  void ListUnused(const StepNotes& notes, ComparedShards::Stats stats, v1::Step& step) const;

  // The result, with the names of its groups. Nothing if it is malformed.
  std::optional<StepResult> Read(const StepCall& call, const v1::StepResult& reply);

  Channel channel_;
  const Binding& binding_;
  uint64_t layout_;
  ComparedShards compared_;
  uint32_t role_ = 0;  // Ranks with equal amounts of the model have the same work to do.
  GradientTotals totals_;
  std::optional<SharedLoss> shared_loss_;
  std::shared_ptr<SpikeHistory> spikes_;
  bool identical_ = false;
  std::vector<std::string> unused_;
};

}  // namespace gradcoord::worker
