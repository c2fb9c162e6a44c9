#include "checkpoint/checkpointer.h"

#include <array>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "failure.h"
#include "gradcoord/core/text.h"
#include "word_halves.h"

namespace gradcoord::trainer {

absl::StatusOr<std::optional<TrainingState>> Checkpointer::Resume(int64_t held) {
  if (absl::Status status = StartAttempt(); !status.ok()) return status;
  absl::StatusOr<CheckpointDirectory::Loaded> loaded = directory_.Load(held);
  if (!loaded.ok()) return FailJob(job_, loaded.status());
  if (absl::Status status = directory_.TryWriting(attempt_); !status.ok())
    return FailJob(job_, status);
  if (absl::Status status = CheckSame(loaded->id); !status.ok()) return status;
  if (job_.rank() == 0) directory_.Sweep();
  step_ = loaded->id.step;
  return step_ > held ? std::optional(std::move(loaded->state)) : std::nullopt;
}

absl::Status Checkpointer::Save(const TrainingState& state) {
  absl::Status status = directory_.WriteSlice(attempt_, state);
  status = status.ok() ? job_.Barrier("checkpoint") : FailJob(job_, status);
  if (status.ok()) step_ = state.step;
  if (job_.rank() != 0) return status;
  if (status.ok()) {
    status = directory_.Publish(attempt_, state);
    if (!status.ok()) status = FailJob(job_, status);
  } else if (const auto error = ErrorOf(status); error && error->kind != ErrorKind::kArgument) {
    return status;  // The others may still be writing. The next epoch sweeps.
  }
  directory_.Sweep();  // After a failed write too, to give the room back.
  return status;
}

// Rank 0 claims the directory, and only then do the others read from it.
absl::Status Checkpointer::StartAttempt() {
  if (job_.rank() == 0) {
    std::random_device entropy;
    attempt_ = std::uniform_int_distribution<uint64_t>()(entropy);
    const absl::Status staked = directory_.BeginClaim({job_hash_, job_.run(), attempt_});
    if (!staked.ok()) return FailJob(job_, staked);
  }
  const absl::StatusOr<std::vector<double>> halves =
      job_.AllReduce(std::array{HighHalf(attempt_), LowHalf(attempt_)}, Reduction::kSum, "attempt");
  if (!halves.ok()) return halves.status();
  attempt_ = JoinHalves((*halves)[0], (*halves)[1]);
  if (job_.rank() == 0) {
    if (absl::Status status = directory_.CompleteClaim(attempt_); !status.ok())
      return FailJob(job_, status);
  }
  return job_.Barrier("claimed");
}

absl::Status Checkpointer::CheckSame(const CheckpointId& id) {
  const auto ranks = job_.AllGather(
      std::array{static_cast<double>(id.step), HighHalf(id.attempt), LowHalf(id.attempt)},
      "resume");
  if (!ranks.ok()) return ranks.status();
  std::vector<int> others;
  for (int rank = 0; rank < std::ssize(*ranks); ++rank) {
    if ((*ranks)[rank] != ranks->front()) others.push_back(rank);
  }
  if (others.empty()) return absl::OkStatus();
  const auto step_of = [&](int rank) { return static_cast<int64_t>((*ranks)[rank][0]); };
  const std::string problem = absl::StrCat(
      FormatRanks(others), " found another checkpoint than rank 0, which has step ", step_of(0),
      " where rank ", others.front(), " has step ", step_of(others.front()),
      ". Every rank's --checkpoint must be one shared directory");
  return FailOnDifference(job_, *ranks, problem);
}

}  // namespace gradcoord::trainer
