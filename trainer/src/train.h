#pragma once

#include <chrono>
#include <functional>
#include <stop_token>

#include "absl/status/status.h"
#include "gradcoord/trainer/corpus.h"
#include "gradcoord/trainer/settings.h"
#include "gradcoord/trainer/step_record.h"
#include "gradcoord/worker/job.h"

namespace gradcoord::trainer {

struct TrainOptions {
  Settings settings;
  std::chrono::milliseconds timeout{};  // For the tensor engine to connect.
  std::stop_token failure;              // Requested by the job's on_failure.

  // Told the number of parameters, once every rank is ready.
  std::function<void(int64_t)> on_start;
  // An error stops every rank.
  std::function<absl::Status(const StepRecord&)> on_step;
};

// Runs this rank's part of the training. All ranks succeed or all fail.
absl::Status Train(Job& job, const Corpus& corpus, const TrainOptions& options);

}  // namespace gradcoord::trainer
