#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "flags.h"
#include "gradcoord/worker/job.h"
#include "model/corpus.h"
#include "model/model.h"
#include "report/progress.h"
#include "report/step_log.h"

namespace gradcoord::trainer {

// Where an epoch's first state came from.
struct Origin {
  int64_t step = 0;
  bool handed_over = false;  // Otherwise from the checkpoint, or at step 0 from the seed.
  int64_t reached = 0;       // The last step that a member knew of.
};

// All that a worker prints and logs, but for its last error. Every rank makes the calls that take a
// job, and the one that is rank 0 at the time speaks for all. The process keeps one through all its
// epochs. Calls are for the main thread, unless they say otherwise.
class Reporter {
 public:
  Reporter(const Flags& flags, const Corpus& corpus, const Model<float>& model,
           std::optional<StepLog> log);

  void Begin(const Job& job, int replicas, const Origin& origin);
  absl::Status Step(Job& job, const StepRecord& record);
  // For a step whose rank 0 may have died before it wrote the line.
  absl::Status LogIfMissing(Job& job, const StepRecord& record);
  void Finished(const Job& job, const Origin& origin);
  void NothingToTrain(int64_t saved_step);
  void Stopped(const Job& job, int64_t step, bool saved);
  void Left(int64_t step);

  // Any thread may call these.
  void Say(const std::string& line) { progress_.PrintLine(line); }
  void Warn(const StallWarning& warning);
  void set_rank(int rank) { rank_ = rank; }

 private:
  absl::Status Log(Job& job, const StepRecord& record);
  std::string Describe(const Origin& origin) const;

  const Flags& flags_;
  const Corpus& corpus_;
  const Model<float>& model_;
  std::optional<StepLog> log_;
  Progress progress_;
  std::atomic<int> rank_ = -1;
  bool begun_ = false;
};

}  // namespace gradcoord::trainer
