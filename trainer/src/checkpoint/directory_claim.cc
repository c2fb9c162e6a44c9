#include "checkpoint/directory_claim.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <cstring>
#include <optional>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "gradcoord/core/text.h"

namespace gradcoord::trainer {
namespace {

namespace fs = std::filesystem;

// The ranks of a run that has just failed take a moment to exit.
constexpr std::chrono::seconds kLockPatience{2};
constexpr std::chrono::milliseconds kLockRetry{20};

// A folder's owner may be adding a file while it is emptied.
constexpr int kRemoveTries = 10;

std::string FolderName(const Claimant& claimant) {
  return absl::StrFormat("claim-%016x-%016x-%016x.tmp", claimant.job, claimant.run,
                         claimant.attempt);
}

// Nothing unless FolderName gives exactly `name`.
std::optional<Claimant> ParseFolderName(const std::string& name) {
  const std::vector<std::string> parts = absl::StrSplit(name, '-');
  if (parts.size() != 4) return std::nullopt;
  std::array<uint64_t, 3> words{};
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& part = parts[i + 1];
    std::from_chars(part.data(), part.data() + part.size(), words[i], 16);
  }
  const Claimant claimant = {words[0], words[1], words[2]};
  return FolderName(claimant) == name ? std::optional(claimant) : std::nullopt;
}

Descriptor OpenFolder(const fs::path& path) {
  return Descriptor(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

bool IsLockedOut(const Descriptor& file, int mode) {
  return file.is_open() && flock(file.get(), mode | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

absl::Status SystemRefusal(const fs::path& directory, const char* verb) {
  return RefuseDirectory(directory, absl::StrCat("cannot be ", verb, ": ", std::strerror(errno)));
}

}  // namespace

absl::Status RefuseDirectory(const fs::path& path, const std::string& problem) {
  return absl::InvalidArgumentError("the checkpoint directory " + Quote(path.string()) + " " +
                                    problem);
}

absl::StatusOr<std::unique_ptr<DirectoryClaim>> DirectoryClaim::Create(const fs::path& directory,
                                                                       const Claimant& claimant) {
  std::unique_ptr<DirectoryClaim> claim(new DirectoryClaim());
  claim->directory_ = directory;
  claim->open_directory_ = OpenFolder(directory);
  if (!claim->open_directory_.is_open()) return SystemRefusal(directory, "opened");
  const fs::path folder = directory / FolderName(claimant);
  if (mkdir(folder.c_str(), 0777) != 0) return SystemRefusal(directory, "written");
  claim->folder_ = folder;
  claim->folder_lock_ = OpenFolder(folder);

  const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
  while (IsLockedOut(claim->folder_lock_, LOCK_EX) || !claim->NoteOthers(claimant)) {
    if (std::chrono::steady_clock::now() > deadline) {
      return RefuseDirectory(directory, "is in use by another run");
    }
    std::this_thread::sleep_for(kLockRetry);
  }
  return claim;
}

DirectoryClaim::~DirectoryClaim() {
  std::error_code ignored;  // The next claim removes what is left.
  if (!folder_.empty()) fs::remove_all(folder_, ignored);
}

bool DirectoryClaim::NoteOthers(const Claimant& claimant) {
  others_.clear();
  std::error_code error;
  for (fs::directory_iterator entry(directory_, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::optional<Claimant> other = ParseFolderName(entry->path().filename());
    std::error_code gone;
    if (!other || entry->path() == folder_ || !fs::is_directory(entry->symlink_status(gone))) {
      continue;
    }
    const bool same_job =
        other->job == claimant.job || (other->run == claimant.run && claimant.run != 0);
    if (!same_job && IsLockedOut(OpenFolder(entry->path()), LOCK_SH)) return false;
    others_.push_back(entry->path());
  }
  return true;
}

absl::Status DirectoryClaim::RevokeOthers() {
  for (const fs::path& other : others_) {
    std::error_code error;
    for (int tries = 0; tries == 0 || (error && tries < kRemoveTries); ++tries) {
      fs::remove_all(other, error);
    }
    if (error) {
      return RefuseDirectory(directory_, "holds " + Quote(other.filename().string()) +
                                             ", which cannot be removed: " + error.message());
    }
  }
  others_.clear();
  return absl::OkStatus();
}

bool DirectoryClaim::Stands() const {
  std::error_code error;
  return fs::exists(folder_, error);
}

absl::Status DirectoryClaim::Publish(const std::string& name) const {
  if (rename(Draft(name).c_str(), (directory_ / name).c_str()) != 0 ||
      (fsync(open_directory_.get()) != 0 && errno != EINVAL)) {
    return SystemRefusal(directory_, "written");
  }
  return absl::OkStatus();
}

}  // namespace gradcoord::trainer
