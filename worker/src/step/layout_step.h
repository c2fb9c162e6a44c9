#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/kernels/backends.h"
#include "gradcoord/v1/round.pb.h"
#include "gradcoord/worker/channel.h"
#include "gradcoord/worker/layout.h"
#include "step/binding.h"
#include "step/step_round.h"

namespace gradcoord::worker {

// A declared layout's step: the read pass, one round, and the write pass. A Layout owns it,
// with any Accumulator that is bound to that layout. It takes one call at a time, from any thread.
//
// While a step is queued, the Relay's thread has the binding, the round, the stats and the account.
// So whatever uses those waits for that step first.
class LayoutStep {
 public:
  // `declared` has weights for each compared shard.
  LayoutStep(Channel channel, std::vector<Shard> shards, const v1::Declared& declared);
  ~LayoutStep();

  const Channel& channel() const { return round_.channel(); }
  int threads() const;
  bool shares_loss() const { return round_.shares_loss(); }
  kernels::Backend& backend() { return backend_; }
  const std::vector<Shard>& shards() const { return binding_.shards(); }

  // Waits for a step that is queued.
  StepRound& round();

  // `loss` is given under STEP_MODE_FINISH, and `balance` may be.
  absl::StatusOr<StepResult> Run(v1::StepMode mode, std::span<const Gradient> gradients,
                                 const LossTotals* loss, const StepSettings& settings,
                                 Balance* balance = nullptr);

  // The same as Layout::FinishStepAsync. It is in queue/queue_step.cc.
  absl::StatusOr<PendingStep> Queue(v1::StepMode mode, std::span<const Gradient> gradients,
                                    const QueuedLoss* loss, const StepSettings& settings,
                                    const QueueOptions& given, Balance* balance = nullptr);

  // As those of a Layout.
  void SetAliases(Aliases aliases);
  SpikeHistory spike_history();
  void SetSpikeHistory(SpikeHistory history);

  StepNotes notes;
  std::optional<Announcement> announced;     // For the next step that has a loss.
  std::shared_ptr<Balance> callers_balance;  // From Layout::CheckBalance.
  const std::shared_ptr<OriginSearch> origin_search = std::make_shared<OriginSearch>();

 private:
  // Takes what the caller has said of this step.
  StepCall Begin(v1::StepMode mode, const StepSettings& settings);
  // Ends the last queued step. If its error was never taken, this step's round fails with it.
  absl::Status Settle();
  // Binds the gradients, or says why this rank must fail the round.
  std::optional<std::string> Prepare(const StepCall& call, std::span<const Gradient> gradients,
                                     bool fused);
  // Sets the call's groups. It is a round if they are none of the last few.
  absl::Status MatchGroups(StepCall& call);
  std::span<const int64_t> Firsts(const StepCall& call);
  absl::Status Refuse(const std::string& problem) const;

  // All of a step on this thread.
  absl::StatusOr<StepResult> Complete(StepCall& call, std::span<const Gradient> gradients,
                                      Balance* balance, bool fused);
  bool ProjectAgain(std::span<const Gradient> gradients, uint64_t salt,
                    std::span<const int64_t> firsts, std::span<sketch::Projection> projections);
  std::optional<Error> Write(const StepCall& call, const absl::StatusOr<StepResult>& result,
                             bool fused);
  absl::Status NoteUnwritten(const Error& error);

  // Sets `queued_`, or returns the error of the round that it has failed.
  absl::Status Enqueue(StepCall& call, std::span<const Gradient> gradients, const QueuedLoss* loss,
                       Place place, const QueueOptions& options, Balance* balance);

  Binding binding_;
  StepRound round_;
  kernels::Backends backend_;
  std::vector<kernels::TensorStats> stats_;  // One for each gradient of the last call, and spares.
  BalanceAccount account_;
  Aliases aliases_;
  // Oldest first. Only a round that succeeds changes it, so all members have the same.
  std::deque<ParameterGroups::Shared> groups_;
  std::optional<std::string> unwritten_;  // Why the last write pass failed. The next step says so.
  std::shared_ptr<QueuedRound> queued_;   // Until the next step.
};

}  // namespace gradcoord::worker
