#include "gradcoord/worker/checkpoint_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "absl/strings/str_format.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/files.h"
#include "gradcoord/core/text.h"

namespace gradcoord {
namespace {

namespace fs = std::filesystem;

// The ranks of a run that has just failed take a moment to exit.
constexpr std::chrono::seconds kLockPatience{2};
constexpr std::chrono::milliseconds kLockRetry{20};

// A folder's owner may be adding a file while it is emptied.
constexpr int kRemoveTries = 10;

// An empty file in a step's folder.
constexpr const char* kDoubtful = "doubtful";

bool IsLockedOut(const Descriptor& file, int mode) {
  return file.is_open() && flock(file.get(), mode | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

// Whether `claim` is another job's, and its owner lives.
bool KeepsOut(const fs::path& claim, const Claimant& claimant) {
  const std::string name = claim.filename();
  if (name.starts_with(absl::StrFormat("claim-%016x-", claimant.job))) return false;
  if (claimant.run != 0 &&
      name.find(absl::StrFormat("-%016x-", claimant.run)) != std::string::npos) {
    return false;
  }
  return IsLockedOut(OpenFile(claim, O_RDONLY), LOCK_SH);
}

}  // namespace

uint64_t Claimant::HashJob(const std::string& name, const std::string& address) {
  return std::hash<std::string>()(name + "\n" + address);
}

absl::Status CheckpointFolder::Make() const {
  std::error_code error;
  fs::create_directories(path_, error);
  if (!error && access(path_.c_str(), R_OK | W_OK | X_OK) != 0) error = LastError();
  return Written(error);
}

absl::Status CheckpointFolder::BeginFence(const Claimant& claimant) {
  std::string word;
  for (int digit = 0; digit < 16; ++digit) word += "[0-9a-f]";
  const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
  while (true) {
    std::error_code error;
    others_ = ListFolder(path_, absl::StrFormat("claim-%1$s-%1$s-%1$s.tmp", word), &error);
    if (error) return Refuse("cannot be read: " + error.message());
    std::erase(others_, claim_);
    if (std::ranges::none_of(others_, [&](auto& other) { return KeepsOut(other, claimant); })) {
      break;
    }
    if (std::chrono::steady_clock::now() > deadline) return Refuse("is in use by another run");
    std::this_thread::sleep_for(kLockRetry);
  }
  for (const fs::path& other : ListFolder(path_, ".partial-" + word)) {
    if (other != claim_) others_.push_back(other);
  }
  return absl::OkStatus();
}

absl::Status CheckpointFolder::CompleteFence() {
  for (const fs::path& other : std::exchange(others_, {})) {
    if (absl::Status status = Remove(other); !status.ok()) return status;
  }
  return absl::OkStatus();
}

uint64_t CheckpointFolder::NewAttempt() { return std::stoull(RandomHex(), nullptr, 16) >> 12; }

std::string CheckpointFolder::ClaimName(const Claimant& claimant) {
  const auto [job, run, attempt] = claimant;
  return job == 0 ? absl::StrFormat(".partial-%016x", attempt)
                  : absl::StrFormat("claim-%016x-%016x-%016x.tmp", job, run, attempt);
}

absl::Status CheckpointFolder::Claim(const Claimant& claimant) {
  Release();
  const fs::path folder = path_ / ClaimName(claimant);
  if (mkdir(folder.c_str(), 0777) != 0) return Written(LastError());
  claim_ = folder;
  lock_ = OpenFile(claim_, O_RDONLY);
  // Only another job that is testing it at this moment can have the lock.
  if (IsLockedOut(lock_, LOCK_EX)) return Refuse("is in use by another run");
  return absl::OkStatus();
}

void CheckpointFolder::Release() {
  if (getpid() != process_) return;
  if (!claim_.empty()) Remove(std::exchange(claim_, {})).IgnoreError();  // Or the next fence does.
  lock_.Close();
}

bool CheckpointFolder::ClaimStands() const { return access(claim_.c_str(), F_OK) == 0; }

absl::Status CheckpointFolder::PublishFile(const std::string& name) const {
  std::error_code error;
  fs::rename(claim_ / name, path_ / name, error);
  return Written(error ? error : Sync(path_));
}

absl::StatusOr<bool> CheckpointFolder::PublishStep(const fs::path& draft, int64_t step, size_t keep,
                                                   StateHealth health) const {
  absl::StatusOr<std::vector<int64_t>> steps = Steps();
  if (!steps.ok()) return steps.status();
  if (!steps->empty() && steps->back() >= step) return true;
  const auto is_sound = [&](int64_t old) { return !IsDoubtful(old); };
  if (!health.finite_parameters && !health.finite_step.value_or(false) &&
      std::ranges::any_of(*steps, is_sound)) {
    return false;
  }
  if (!health.finite_parameters || !health.finite_step.value_or(true) || health.has_nan) {
    if (!OpenFile(draft / kDoubtful, O_WRONLY | O_CREAT).is_open()) return Written(LastError());
    std::erase_if(*steps, is_sound);
  }
  std::error_code error = Sync(draft);
  if (!error) fs::rename(draft, path_ / StepName(step), error);  // Never over one with files.
  if (!error) error = Sync(path_);
  if (error) return Written(error);
  steps->push_back(step);
  for (size_t old = 0; old + keep < steps->size(); ++old) {
    if (absl::Status status = Remove(path_ / StepName((*steps)[old])); !status.ok()) return status;
  }
  return true;
}

std::string CheckpointFolder::StepName(int64_t step) { return absl::StrFormat("step-%09d", step); }

absl::StatusOr<std::vector<int64_t>> CheckpointFolder::Steps() const {
  std::vector<int64_t> steps;
  std::error_code error;
  for (const fs::path& folder : ListFolder(path_, "step-[0-9]*", &error)) {
    const std::string name = folder.filename();
    const int64_t step = std::strtoll(&name[name.find('-') + 1], nullptr, 10);
    if (name == StepName(step)) steps.push_back(step);
  }
  if (error) return Refuse("cannot be read: " + error.message());
  std::ranges::sort(steps);
  return steps;
}

absl::StatusOr<int64_t> CheckpointFolder::NewestStep() const {
  const absl::StatusOr<std::vector<int64_t>> steps = Steps();
  if (!steps.ok()) return steps.status();
  return steps->empty() ? -1 : steps->back();
}

bool CheckpointFolder::IsDoubtful(int64_t step) const {
  return access((path_ / StepName(step) / kDoubtful).c_str(), F_OK) == 0;
}

absl::Status CheckpointFolder::Refuse(const std::string& problem) const {
  return ToStatus({ErrorKind::kArgument, "cannot use the checkpoint directory: " +
                                             Quote(path_.string()) + " " + problem});
}

absl::Status CheckpointFolder::Written(std::error_code error) const {
  return error ? Refuse("cannot be written: " + error.message()) : absl::OkStatus();
}

// By another name, so that half of it is never published or taken for a checkpoint.
absl::Status CheckpointFolder::Remove(const fs::path& folder) const {
  const std::string name = folder.filename();
  const fs::path waste = path_ / ClaimName({.attempt = NewAttempt()});
  std::error_code error;
  fs::rename(folder, waste, error);
  if (error.value() == ENOENT) return absl::OkStatus();
  const bool renamed = !error;
  for (int tries = 0; renamed && tries < kRemoveTries; ++tries) {
    fs::remove_all(waste, error);
    if (!error) return absl::OkStatus();
  }
  // The next fence removes what is left. But a job's claim must go now: over NFS its owner may
  // still reach it by its old name, and rename a file out of it.
  if (renamed && !name.starts_with("claim-")) return absl::OkStatus();
  return Refuse("holds " + Quote((renamed ? waste : folder).filename().string()) +
                ", which cannot be removed: " + error.message());
}

}  // namespace gradcoord
