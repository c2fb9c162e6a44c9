#include "checkpointer.h"

#include <array>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gradcoord/core/text.h"
#include "word_halves.h"

namespace gradcoord::trainer {

absl::Status Checkpointer::Resume(TrainingState& state) {
  if (absl::Status status = StartAttempt(); !status.ok()) return status;
  absl::StatusOr<CheckpointDirectory::Loaded> loaded = directory_.Load();
  if (!loaded.ok()) return Fail(loaded.status());
  if (absl::Status status = directory_.TryWriting(attempt_); !status.ok()) return Fail(status);
  if (absl::Status status = CheckSame(loaded->id); !status.ok()) return status;
  if (job_.rank() == 0) directory_.Sweep();
  if (loaded->id.step > 0) state = std::move(loaded->state);
  return absl::OkStatus();
}

absl::Status Checkpointer::Save(const TrainingState& state) {
  absl::Status status = directory_.WriteSlice(attempt_, state);
  status = status.ok() ? job_.Barrier("checkpoint") : Fail(status);
  if (job_.rank() != 0) return status;
  if (status.ok()) {
    status = directory_.Publish(attempt_, state);
    if (!status.ok()) status = Fail(status);
  } else if (const auto error = ErrorOf(status); error && error->kind != ErrorKind::kArgument) {
    return status;  // This rank may have been replaced, and the directory be another's.
  }
  directory_.Sweep();  // After a failed write too, to give the room back.
  return status;
}

// Rank 0 claims the directory, and only then do the others learn the attempt and read from it.
absl::Status Checkpointer::StartAttempt() {
  if (job_.rank() == 0) {
    std::random_device entropy;
    attempt_ = std::uniform_int_distribution<uint64_t>()(entropy);
    if (absl::Status status = directory_.Claim(attempt_); !status.ok()) return Fail(status);
  }
  const absl::StatusOr<std::vector<double>> halves =
      job_.AllReduce(std::array{HighHalf(attempt_), LowHalf(attempt_)}, Reduction::kSum, "attempt");
  if (!halves.ok()) return halves.status();
  attempt_ = JoinHalves((*halves)[0], (*halves)[1]);
  return absl::OkStatus();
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
  return absl::InvalidArgumentError(absl::StrCat(
      FormatRanks(others), " found another checkpoint than rank 0, which has step ", step_of(0),
      " where rank ", others.front(), " has step ", step_of(others.front()),
      ". Every rank's --checkpoint must be one shared directory"));
}

// Tells the other ranks. This one knows the cause better than the coordinator does.
absl::Status Checkpointer::Fail(const absl::Status& cause) {
  job_.Abort(std::string{cause.message()}).IgnoreError();
  return cause;
}

}  // namespace gradcoord::trainer
