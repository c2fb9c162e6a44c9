#pragma once

#include <cstdint>

#include "gradcoord/worker/job.h"
#include "worker.h"

// What rank 0 says of an epoch's start and of a run's end, on the main thread.
namespace gradcoord::trainer {

// Where an epoch's first state came from.
struct Origin {
  int64_t step = 0;
  bool handed_over = false;  // Otherwise from the checkpoint, or at step 0 from the seed.
  int64_t reached = 0;       // The last step that a member knew of.
};

// Call it before the progress is started.
void SayEpochBegins(Worker& worker, const Job& job, int replicas, const Origin& origin);
void SayNothingToTrain(Worker& worker, int64_t saved_step);
void SayStopped(Worker& worker, int64_t step, bool saved);

}  // namespace gradcoord::trainer
