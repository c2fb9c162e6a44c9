#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "elastic/held_state.h"
#include "engine/engine.h"
#include "engine/sharding.h"
#include "gradcoord/worker/accumulator.h"
#include "gradcoord/worker/job.h"
#include "model/corpus.h"
#include "model/model.h"
#include "settings.h"

namespace gradcoord::trainer {

// One rank's share of the arithmetic, for one epoch. Every rank makes each call. RunEpoch owns it,
// and only the main thread uses it.
class Trainer {
 public:
  Trainer(Job& job, const Corpus& corpus, const Settings& settings, Model<float>& model,
          const Sharding& sharding, Engine engine);
  Trainer(const Trainer&) = delete;  // The accumulator points back at it.

  // Comes first: it is also the round that the engine needs before its first use.
  absl::Status Declare(int64_t next_step);

  // Gives every rank the whole of a state. Each of its shards is `given` by one rank, and the
  // other ranks give null.
  absl::StatusOr<TrainingState> Assemble(const StateSummary& summary, const HeldState* given);

  // Goes on from this rank's slice of a state.
  void Start(TrainingState slice);

  // The next step's loss and gradient, in its one round. The state stays as it is.
  absl::StatusOr<WindowResult> Measure(bool wants_stop);

  // Takes the step that was last measured.
  absl::Status Advance(const WindowResult& window);

  // Whether the next step's gradient is finite. Its round is no step, so it works after the
  // boundary that ends an epoch.
  absl::StatusOr<bool> Probe();

  int64_t step() const { return step_; }
  int64_t updates() const { return optimizer_.state().updates; }
  bool stopping() const { return stopping_; }  // Whether any rank wanted to, at the last Measure.
  TrainingState state() const { return {step_, values_, optimizer_.state()}; }

 private:
  absl::Status GatherValues();
  std::vector<size_t> NextShare() const;
  LossTotals Backpropagate(std::span<const size_t> documents);
  absl::Status Reduce(std::span<const TensorView> local, std::span<const TensorView> shards);

  Job& job_;
  const Corpus& corpus_;
  const Settings& settings_;
  Model<float>& model_;
  Processor<float>& processor_;
  const Sharding& sharding_;
  Engine engine_;
  std::optional<Accumulator> accumulator_;
  bool stopping_ = false;

  // All that lasts from one step to the next: its number, and this rank's slice.
  int64_t step_ = 0;
  std::vector<float> values_;
  AdamW optimizer_{0};

  std::vector<float> gradient_;  // This rank's slice.
  std::vector<float> whole_values_;
  Buffer<float> placed_values_;  // The same, in the processor's memory.
  Buffer<float> whole_gradient_;
};

}  // namespace gradcoord::trainer
