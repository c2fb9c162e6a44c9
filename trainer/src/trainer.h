#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <stop_token>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "engine/sharding.h"
#include "gradcoord/worker/accumulator.h"
#include "gradcoord/worker/job.h"
#include "model/batch.h"
#include "worker.h"

namespace gradcoord::trainer {

// One rank's share of the arithmetic, for one epoch. Every rank makes each call. RunEpoch owns it,
// and only the main thread uses it.
class Trainer {
 public:
  Trainer(Job& job, const Worker& worker, const Sharding& sharding);
  Trainer(const Trainer&) = delete;  // The accumulator points back at it.

  // Comes first. It connects the engine, whose calls `failure` ends, and declares the shards.
  absl::Status Connect(const std::stop_token& failure, int64_t next_step);

  // Gives every rank the whole of a state. Each of its shards is `given` by one rank, and the
  // other ranks give null.
  absl::StatusOr<TrainingState> Assemble(const StateSummary& summary, const HeldState* given);

  // Goes on from a whole state, of which it keeps this rank's slice.
  void Start(const TrainingState& whole);

  // The next step's loss and gradient, in its one round. The state stays as it is.
  absl::StatusOr<WindowResult> Measure(bool wants_stop);

  // Takes the step that was last measured.
  absl::Status Advance(const WindowResult& window);

  // Whether the next step's gradient is finite. Its round is no step, so it works after the
  // boundary that ends an epoch.
  absl::StatusOr<bool> Probe();

  bool stopping() const { return stopping_; }  // Whether any rank wanted to, at the last Measure.
  const TrainingState& state() const { return state_; }

 private:
  absl::Status GatherValues();
  std::vector<std::string_view> NextShare() const;
  LossTotals Backpropagate(Documents documents);
  absl::Status Reduce(std::span<const TensorView> local, std::span<const TensorView> shards);

  Job& job_;
  const Worker& worker_;
  const Settings& settings_;
  Processor<float>& processor_;
  const Sharding& sharding_;
  Engine engine_;
  std::shared_ptr<Balance> balance_;
  std::optional<Accumulator> accumulator_;
  bool stopping_ = false;

  TrainingState state_;          // This rank's slice,
  std::vector<float> gradient_;  // and its gradient.
  std::vector<float> whole_values_;
  Buffer<float> placed_values_;  // The same, in the processor's memory.
  Buffer<float> whole_gradient_;
};

}  // namespace gradcoord::trainer
