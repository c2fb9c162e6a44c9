#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/trainer/corpus.h"
#include "gradcoord/trainer/processor.h"
#include "gradcoord/trainer/settings.h"
#include "gradcoord/trainer/step_record.h"
#include "gradcoord/worker/job.h"

namespace gradcoord::trainer {

struct TrainOptions {
  Settings settings;
  std::optional<std::string> checkpoint;        // A directory.
  std::chrono::milliseconds timeout{};          // For the tensor engine to connect.
  std::stop_token failure;                      // Requested by the job's on_failure.
  std::shared_ptr<Processor<float>> processor;  // Computes the gradients, and holds their sums.

  // Asked once a step. If any rank says yes, all save a checkpoint and stop after that step.
  std::function<bool()> wants_stop;
  // Called once every rank is ready, unless there is nothing to train.
  std::function<void(int64_t parameters, int64_t resumed_step)> on_start;
  // An error stops every rank.
  std::function<absl::Status(const StepRecord&)> on_step;
};

struct Outcome {
  int64_t resumed_step = 0;  // 0 for a new run.
  int64_t step = 0;          // The one reached: short of the settings' only after a stop.
};

// Runs this rank's part of the training. All ranks succeed or all fail. A run that diverges fails.
absl::StatusOr<Outcome> Train(Job& job, const Corpus& corpus, const TrainOptions& options);

}  // namespace gradcoord::trainer
