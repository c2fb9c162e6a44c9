#include "checkpoint/checkpointer.h"

#include <unistd.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "failure.h"
#include "gradcoord/core/text.h"
#include "word_halves.h"

namespace gradcoord::trainer {

absl::StatusOr<TrainingState> Checkpointer::Resume(int64_t held) {
  if (absl::Status status = StartAttempt(); !status.ok()) return status;
  absl::StatusOr<Checkpoint> loaded = Load(held);
  if (!loaded.ok()) return FailJob(job_, loaded.status());
  if (absl::Status status = CheckSame(loaded->id); !status.ok()) return status;
  if (job_.rank() == 0) SweepShards(folder_);
  step_ = loaded->id.step;
  return std::move(loaded->state);
}

absl::Status Checkpointer::Save(const TrainingState& slice, const Placement& placement) {
  const CheckpointId id = {slice.step, attempt_};
  absl::Status status;
  // Replicas are equal, so only the first writes.
  if (placement.replica() == 0) status = WriteShard(folder_.path(), {id, placement.rank}, slice);
  status = status.ok() ? job_.Barrier("checkpoint") : FailJob(job_, status);
  if (status.ok()) step_ = slice.step;
  if (job_.rank() != 0) return status;
  if (status.ok()) {
    status = PublishManifest(folder_, {{id, placement.shard_world(), slice.updates},
                                       worker_.recipe,
                                       DescribeModel(worker_.model.parameters())});
    if (!status.ok()) status = FailJob(job_, status);
  } else if (ErrorOf(status) && !IsKind(status, ErrorKind::kArgument)) {
    return status;  // The others may still be writing. The next epoch sweeps.
  }
  SweepShards(folder_);  // After a failed write too, to give the room back.
  return status;
}

// Rank 0 claims the directory, and only then do the others read from it.
absl::Status Checkpointer::StartAttempt() {
  if (job_.rank() == 0) {
    attempt_ = CheckpointFolder::NewAttempt();
    const Claimant claimant = {worker_.job_hash, job_.run(), attempt_};
    absl::Status status = folder_.Claim(claimant);
    if (status.ok()) status = folder_.BeginFence(claimant);
    if (!status.ok()) return FailJob(job_, status);
  }
  const absl::StatusOr<std::vector<double>> halves =
      job_.AllReduce(std::array{HighHalf(attempt_), LowHalf(attempt_)}, Reduction::kSum, "attempt");
  if (!halves.ok()) return halves.status();
  attempt_ = JoinHalves((*halves)[0], (*halves)[1]);
  if (job_.rank() == 0) {
    absl::Status status = folder_.CompleteFence();
    if (status.ok()) status = EnsureManifest(folder_, attempt_);
    if (!status.ok()) return FailJob(job_, status);
  }
  return job_.Barrier("claimed");
}

// Also tries whether this rank can write, before any step depends on it.
absl::StatusOr<Checkpoint> Checkpointer::Load(int64_t held) const {
  const std::filesystem::path& directory = folder_.path();
  if (job_.rank() != 0 && access((directory / kManifestName).c_str(), F_OK) != 0) {
    return folder_.Refuse(absl::StrCat("has no manifest on this rank. ", kShareTheDirectory));
  }
  auto loaded = LoadCheckpoint(directory, worker_.model.parameters(), worker_.recipe, held);
  if (!loaded.ok()) return loaded;
  // No checkpoint has shards at step 0, so one that a crash leaves is swept.
  const ShardId trial = {{0, attempt_}, job_.rank()};
  if (absl::Status status = WriteShard(directory, trial, {}); !status.ok()) return status;
  unlink((directory / ShardName(trial)).c_str());
  return loaded;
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
  const std::string problem =
      absl::StrCat(FormatRanks(others), " found another checkpoint than rank 0, which has step ",
                   step_of(0), " where rank ", others.front(), " has step ",
                   step_of(others.front()), ". ", kShareTheDirectory);
  return FailOnDifference(job_, *ranks, problem);
}

}  // namespace gradcoord::trainer
