#include "gradcoord/worker/checkpoint_saver.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <thread>

#include "gradcoord/core/files.h"
#include "gradcoord/core/text.h"
#include "gradcoord/worker/agreement.h"

namespace gradcoord {
namespace {

namespace fs = std::filesystem;
using std::chrono::microseconds;

constexpr size_t kQueuedDrafts = 8;
constexpr size_t kQueuedBytes = 32 << 20;
constexpr std::chrono::milliseconds kSaveRetry{500};
// For other ranks' files to show: once a round has said that they are written, and at an exit.
constexpr std::chrono::seconds kVisible{60};
constexpr std::chrono::seconds kParting{2};
constexpr char kInMemory[] = ". The state is still in memory";

// Another host's files give no notice. The pauses grow, so a wait is at most a fifth too long.
void PollUntil(absl::FunctionRef<bool()> is_done) {
  for (microseconds pause(1000); !is_done();
       pause = std::min(pause * 6 / 5, microseconds(200000))) {
    std::this_thread::sleep_for(pause);
  }
}

// Unlike Quote, it keeps the end of a long one.
std::string QuotePath(const fs::path& path) { return '"' + Printable(path.string(), 4096) + '"'; }

// A full disk may still take a folder.
absl::Status TryWriting(const CheckpointFolder& folder) {
  const std::array<std::byte, 4096> block{};
  const fs::path trial = folder.claim() / "trial";
  const Descriptor file = OpenFile(trial, O_WRONLY | O_CREAT);
  const bool is_written = file.is_open() && WriteAll(file, block) == block.size();
  const std::error_code error = LastError();
  unlink(trial.c_str());
  return is_written ? absl::OkStatus() : folder.Refuse("cannot be written: " + error.message());
}

absl::Status Interrupted() { return ToStatus({ErrorKind::kUnavailable, "a save was interrupted"}); }

}  // namespace

Claimant NewClaimant(const Job& job) {
  return {Claimant::HashJob(job.name(), job.address()), job.run(), CheckpointFolder::NewAttempt()};
}

absl::StatusOr<Fence> FenceFolder(Job& job, CheckpointFolder& folder, const Claimant& own) {
  absl::Status status;
  std::array<double, 3> words{};  // Ranks may know the coordinator by different addresses.
  if (job.rank() == 0) {
    words = {1.0 * (own.job >> 32), 1.0 * static_cast<uint32_t>(own.job), 1.0 * own.attempt};
    status = folder.Claim(own);
    if (status.ok()) status = folder.BeginFence(own);
  }
  const auto first = job.AllReduce(words, Reduction::kSum, "fence");
  if (!first.ok()) return first.status();
  if (job.rank() == 0 && status.ok()) status = folder.CompleteFence();
  const auto word = [&](int index) { return static_cast<uint64_t>((*first)[index]); };
  return Fence{{word(0) << 32 | word(1), own.run, word(2)}, status};
}

absl::StatusOr<bool> AgreeToRetry(Job& job, bool is_willing) {
  const absl::StatusOr<bool> gives_up = AnyRank(job, !is_willing, "retry");
  if (!gives_up.ok()) return gives_up.status();
  if (!*gives_up) std::this_thread::sleep_for(kSaveRetry);
  return !*gives_up;
}

absl::StatusOr<bool> CheckpointDraft::AwaitParts(const std::string& pattern, size_t count) {
  is_written_ = true;
  if (!publishes_) return false;
  std::error_code error;
  bool has_all = false;
  PollUntil([&] {
    has_all = ListFolder(path_, pattern, &error).size() == count;
    return has_all || error || is_cancelled_ || Clock::now() > deadline_.load();
  });
  if (!has_all) {
    return absl::InvalidArgumentError(error ? error.message()
                                            : "the other ranks' files did not come");
  }
  if (earlier_) PollUntil([&] { return earlier_->is_over_.load(); });
  return true;
}

absl::StatusOr<bool> CheckpointDraft::Publish(StateHealth health) {
  absl::StatusOr<bool> is_kept =
      CheckpointFolder(folder()).PublishStep(path_, step_, keep_, health);
  is_published_ = is_kept.ok();
  return is_kept;
}

std::string CheckpointDraft::Fail(const std::string& reason) {
  if (is_cancelled_) return "";
  problem_ = "cannot write " + QuotePath(folder() / CheckpointFolder::StepName(step_)) + " (" +
             reason + ")";
  has_failed_ = true;
  return problem_ + kInMemory;
}

void CheckpointDraft::End() {
  is_written_ = true;
  earlier_.reset();
  if (std::error_code left_to_the_next_fence; publishes_) {
    fs::remove_all(path_, left_to_the_next_fence);
  }
  is_over_ = true;
}

absl::StatusOr<std::optional<int64_t>> CheckpointSaver::Open(Job& job) {
  Cancel();
  count_ = 0;
  const absl::StatusOr<std::string> problem = Take(job);
  if (!problem.ok()) return problem.status();
  if (job.holders().empty()) {
    if (absl::Status all = RefuseTogether(job, "checkpoints", *problem); !all.ok()) return all;
  }
  WarnOf(*problem);
  const absl::StatusOr<int64_t> own = job.rank() == 0 ? folder_.NewestStep() : -1;
  if (!own.ok()) return job.Abort(std::string{own.status().message()});
  const auto newest = job.AllReduce(std::array{1.0 * *own}, Reduction::kMax, "newest checkpoint");
  if (!newest.ok()) return newest.status();
  begun_ = saved_ = std::max<int64_t>(newest->front(), 0);
  return newest->front() < 0 ? std::nullopt : std::optional(saved_);
}

absl::StatusOr<bool> CheckpointSaver::HasRoom(Job& job, int64_t step) {
  size_t queued = 0;
  size_t bytes = 0;
  for (const auto& draft : drafts_) {
    if (draft->is_over_) continue;
    ++queued;
    bytes += draft->bytes_;
  }
  const bool is_full = queued >= kQueuedDrafts || bytes > kQueuedBytes;
  const auto any = job.AllReduce(std::array{1.0 * is_full, 1.0 * HasFailed()}, Reduction::kMax,
                                 "save " + std::to_string(step));
  if (!any.ok()) return any.status();
  if ((*any)[1] > 0) Cancel();  // Rank 0 would wait for ever for the part that failed.
  return (*any)[1] > 0 || (*any)[0] == 0;
}

absl::Status CheckpointSaver::SaveSoon(Job& job, int64_t step, Begin begin) {
  begun_ = step;
  if (claim_.empty()) {
    const absl::StatusOr<std::string> problem = Take(job);
    WarnOf(problem.value_or(""));
    if (!problem.ok() || claim_.empty()) return problem.status();
  }
  Start(claim_ / std::to_string(++count_), step, job.rank() == 0, begin);
  return absl::OkStatus();
}

absl::StatusOr<bool> CheckpointSaver::Settle(Job& job, int64_t step) {
  for (const auto& draft : drafts_) {
    if (!Await(draft->is_written_)) return Interrupted();
  }
  const absl::StatusOr<bool> failed = AnyRank(job, HasFailed(), "wrote " + std::to_string(step));
  if (!failed.ok()) return failed.status();
  if (*failed) Cancel();
  if (!Finish(kVisible)) return Interrupted();
  const auto saved = job.AllReduce(std::array{1.0 * saved_}, Reduction::kMax, "published");
  if (!saved.ok()) return saved.status();
  return saved->front() >= step;
}

absl::Status CheckpointSaver::SaveNow(Job& job, int64_t step, bool insist, Begin begin) {
  const auto deadline = std::chrono::steady_clock::now() + options_.patience;
  while (!options_.interrupted()) {
    if (absl::Status status = SaveSoon(job, step, begin); !status.ok()) return status;
    const auto own = drafts_.empty() ? nullptr : drafts_.back();
    const absl::StatusOr<bool> saved = Settle(job, step);
    if (!saved.ok() || *saved || !insist) return saved.status();
    const auto again = AgreeToRetry(job, std::chrono::steady_clock::now() <= deadline);
    if (!again.ok()) return again.status();
    if (*again) continue;
    absl::Status why = RefuseTogether(job, "unsaved", own && own->has_failed_ ? own->problem_ : "");
    why.Update(absl::InvalidArgumentError("cannot write to " + QuotePath(folder_.path()) +
                                          ", so step " + std::to_string(step) + " is not saved"));
    return why;
  }
  return Interrupted();
}

absl::Status CheckpointSaver::SaveAlone(int64_t step, Begin begin) {
  if (!claimant_) return absl::OkStatus();
  const absl::StatusOr<int64_t> newest = folder_.NewestStep();
  if (!newest.ok() || std::max<int64_t>(*newest, 0) >= step) return newest.status();
  Cancel();
  if (absl::Status status = folder_.Claim(*claimant_); !status.ok()) return status;
  Start(folder_.claim() / "alone", step, /*publishes=*/true, begin);
  return Finish({}) ? absl::OkStatus() : Interrupted();
}

void CheckpointSaver::Cancel() {
  for (const auto& draft : std::exchange(drafts_, {})) draft->is_cancelled_ = true;
}

absl::Status CheckpointSaver::Close() {
  const bool is_finished = Finish(kParting);
  Cancel();
  folder_.Release();
  return is_finished ? absl::OkStatus() : Interrupted();
}

// Each rank has a claim, so that the folder is the job's while any of them lives.
absl::StatusOr<std::string> CheckpointSaver::Take(Job& job) {
  claim_.clear();
  const absl::StatusOr<Fence> fence =
      FenceFolder(job, folder_, claimant_.emplace(NewClaimant(job)));
  if (!fence.ok()) return fence.status();
  absl::Status own = fence->status;
  if (job.rank() == 0 && own.ok()) own = TryWriting(folder_);
  const absl::StatusOr<bool> failed = AnyRank(job, !own.ok(), "claim");
  if (!failed.ok()) return failed.status();
  if (!*failed) claim_ = folder_.path() / CheckpointFolder::ClaimName(fence->first);
  if (!*failed && job.rank() != 0) {
    if (std::error_code error; !fs::is_directory(claim_, error)) {
      return job.Abort("the checkpoint folder " + QuotePath(folder_.path()) +
                       " is not the one that rank 0 has. Every worker needs the same, on a shared "
                       "file system");
    }
    own = folder_.Claim(*claimant_);
    if (own.ok()) own = TryWriting(folder_);
  }
  return std::string{own.message()};
}

void CheckpointSaver::Start(fs::path path, int64_t step, bool publishes, Begin begin) {
  const auto draft = std::make_shared<CheckpointDraft>();
  draft->path_ = std::move(path);
  draft->step_ = step;
  draft->keep_ = options_.keep;
  draft->publishes_ = publishes;
  if (!drafts_.empty()) draft->earlier_ = drafts_.back();
  draft->bytes_ = begin(draft);  // If that throws, nothing waits for it.
  // One that failed stays until a round has told the others.
  std::erase_if(drafts_, [&](const auto& old) { return Collect(*old) && !old->has_failed_; });
  drafts_.push_back(draft);
}

bool CheckpointSaver::Collect(const CheckpointDraft& draft) {
  if (!draft.is_over_) return false;
  if (draft.is_published_) saved_ = std::max(saved_, draft.step_);
  return true;
}

bool CheckpointSaver::Await(const std::atomic<bool>& flag) const {
  bool is_interrupted = false;
  PollUntil([&] { return flag || (is_interrupted = options_.interrupted()); });
  return !is_interrupted;
}

bool CheckpointSaver::Finish(std::chrono::seconds patience) {
  for (const auto& draft : drafts_) {
    if (!Await(draft->is_written_)) return false;
    draft->deadline_ = CheckpointDraft::Clock::now() + patience;
    if (!Await(draft->is_over_)) return false;
    Collect(*draft);
  }
  drafts_.clear();
  return true;
}

void CheckpointSaver::WarnOf(const std::string& problem) const {
  if (!problem.empty()) options_.warn(problem + kInMemory);
}

bool CheckpointSaver::HasFailed() const {
  return std::ranges::any_of(drafts_, [](const auto& draft) { return draft->has_failed_.load(); });
}

}  // namespace gradcoord
