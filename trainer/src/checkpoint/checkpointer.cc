#include "checkpoint/checkpointer.h"

#include <unistd.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "failure.h"
#include "gradcoord/core/text.h"
#include "gradcoord/worker/agreement.h"
#include "gradcoord/worker/checkpoint_saver.h"
#include "word_halves.h"

namespace gradcoord::trainer {
namespace {

constexpr int kTries = 1200;  // Ten minutes, with AgreeToRetry's pauses.

}  // namespace

absl::StatusOr<TrainingState> Checkpointer::Resume(int64_t held) {
  const bool has_state = worker_.flags.elastic && !job_.holders().empty();
  if (absl::Status status = StartAttempt(/*may_fail=*/has_state); !status.ok()) return status;
  absl::StatusOr<Checkpoint> loaded = Load(held, /*tries_writing=*/held == 0 && !has_state);
  if (!loaded.ok()) return FailJob(job_, loaded.status());
  if (absl::Status status = CheckSame(loaded->id); !status.ok()) return status;
  if (job_.rank() == 0 && has_claim_) SweepShards(folder_);
  step_ = loaded->id.step;
  return std::move(loaded->state);
}

absl::Status Checkpointer::Save(const TrainingState& slice, const Placement& placement,
                                bool insists) {
  for (int tries = 1;; ++tries) {
    absl::Status status = TrySave(slice, placement, worker_.flags.elastic && tries < kTries);
    if (!status.ok() || step_ == slice.step) return status;
    const absl::StatusOr<bool> again = AgreeToRetry(job_, insists);
    if (!again.value_or(false)) return again.status();
  }
}

absl::Status Checkpointer::TrySave(const TrainingState& slice, const Placement& placement,
                                   bool may_fail) {
  absl::Status status = has_claim_ ? absl::OkStatus() : StartAttempt(may_fail);
  if (!has_claim_) return status;
  const CheckpointId id = {slice.step, attempt_};
  // Replicas are equal, so only the first writes.
  if (placement.replica() == 0) status = WriteShard(folder_.path(), {id, placement.rank}, slice);
  absl::StatusOr<bool> saved = Agree(status, may_fail);
  if (!saved.ok() && ErrorOf(saved.status()) && !IsKind(saved.status(), ErrorKind::kArgument)) {
    return saved.status();  // The others may still be writing. The next epoch sweeps.
  }
  const bool is_written = saved.value_or(false);
  if (job_.rank() == 0) {
    if (is_written) {
      status = PublishManifest(folder_, {{id, placement.shard_world(), slice.updates},
                                         worker_.recipe,
                                         DescribeModel(worker_.model.parameters())});
    }
    SweepShards(folder_);  // After a failed write too, to give the room back.
    if (is_written && !status.ok() && !(may_fail && folder_.ClaimStands())) {
      return FailJob(job_, status);
    }
  }
  if (is_written && may_fail) saved = Agree(status, may_fail);
  if (saved.value_or(false)) {
    step_ = slice.step;
    has_warned_ = false;
  }
  return saved.status();
}

absl::StatusOr<bool> Checkpointer::Agree(const absl::Status& status, bool may_fail) {
  if (!status.ok() && !may_fail) return FailJob(job_, status);
  const absl::StatusOr<bool> failed = AnyRank(job_, !status.ok(), "checkpoint");
  if (!failed.ok()) return failed.status();
  // No sooner: a rank that was evicted fails to write too, through no fault of the disk.
  if (!status.ok() && !std::exchange(has_warned_, true)) {
    worker_.progress.Say(
        absl::StrCat(status.message(), ". The state is still in memory, and it tries again"),
        stderr);
  }
  return !*failed;
}

// Rank 0 claims the directory, and only then do the others read from it.
absl::Status Checkpointer::StartAttempt(bool may_fail) {
  const absl::StatusOr<Fence> fence = FenceFolder(job_, folder_, NewClaimant(job_));
  if (!fence.ok()) return fence.status();
  attempt_ = fence->first.attempt;
  absl::Status status = fence->status;
  if (job_.rank() == 0 && status.ok()) status = EnsureManifest(folder_, attempt_);
  const absl::StatusOr<bool> claimed = Agree(status, may_fail);
  has_claim_ = claimed.value_or(false);
  return claimed.status();
}

absl::StatusOr<Checkpoint> Checkpointer::Load(int64_t held, bool tries_writing) const {
  const std::filesystem::path& directory = folder_.path();
  if (job_.rank() != 0 && access((directory / kManifestName).c_str(), F_OK) != 0) {
    return folder_.Refuse(absl::StrCat("has no manifest on this rank. ", kShareTheDirectory));
  }
  auto loaded = LoadCheckpoint(directory, worker_.model.parameters(), worker_.recipe, held);
  if (!loaded.ok() || !tries_writing) return loaded;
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
