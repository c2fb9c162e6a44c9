#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "model/adamw.h"
#include "report/step_log.h"

// The training state that outlives an epoch in memory, and how the next epoch finds a whole one
// among its ranks. These are plain values.
namespace gradcoord::trainer {

// The step that made a state, and what else of the run's history the next step needs.
struct StateSummary {
  StepRecord record;    // Step 0 before any. Of its result, only what the log shows.
  bool logged = true;   // False until this process knows that the log has the record.
  int64_t updates = 0;  // The optimizer's.
  int skips = 0;        // Steps in a row, up to this one, whose update was skipped.
};

// What a process can give to a new epoch: one shard of a state. The whole is shard 0 of 1.
struct Offer {
  int shard_rank = 0;
  int shard_world = 0;  // 0 if it has nothing.
  StateSummary summary;
};

// What a process carries from one epoch to the next.
struct HeldState {
  Offer offer;
  TrainingState state;
  bool newest = false;  // As far as it knows. A process that was evicted may have been overtaken.
};

// As numbers for the ranks to gather.
std::vector<double> EncodeOffer(Offer offer);

struct Recovery {
  StateSummary summary;     // The holders'.
  std::vector<int> givers;  // The rank that gives each shard. None if one was lost.
};

// Finds a rank for each shard of the state that `holders` have. Another rank's shard serves only if
// it is of that very state. Nothing if no holder has anything.
std::optional<Recovery> PlanRecovery(std::span<const std::vector<double>> offers,
                                     std::span<const int> holders);

}  // namespace gradcoord::trainer
