#include "files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <random>
#include <system_error>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "sealed.h"

namespace gradcoord::server {
namespace {

constexpr std::string_view kClaimExtension = ".claim";
constexpr off_t kLargestFileBytes = off_t{256} << 20;
constexpr int kAttempts = 12;
constexpr mode_t kFileMode = 0666;  // Both less the umask.
constexpr mode_t kFolderMode = 0777;

Descriptor Create(const Path& path) {
  return Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kFileMode));
}

// Returns errno.
int WriteAndSync(const Path& path, std::string_view contents) {
  const Descriptor file = Create(path);
  if (!file.is_open()) return errno;
  while (!contents.empty()) {
    const ssize_t written = write(file.get(), contents.data(), contents.size());
    if (written < 0 && errno != EINTR) return errno;
    if (written > 0) contents.remove_prefix(written);
  }
  return fsync(file.get()) == 0 ? 0 : errno;
}

// Returns errno.
int Delete(const Path& path) {
  std::error_code error;
  std::filesystem::remove_all(path, error);
  return error.value();
}

absl::Status Contended(const Path& target) {
  return absl::UnavailableError("cannot write " + target.string() +
                                ": other processes keep writing it at the same moment");
}

}  // namespace

absl::Status FileError(std::string_view verb, const Path& path, int error) {
  const bool full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  return absl::UnavailableError((full ? "the store is full: cannot " : "cannot ") +
                                std::string(verb) + " " + path.string() + ": " +
                                std::generic_category().message(error));
}

absl::StatusOr<std::optional<std::string>> ReadFile(const Path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.is_open() && errno == ENOENT) return std::nullopt;
  struct stat about = {};
  if (!file.is_open() || fstat(file.get(), &about) != 0) return FileError("read", path, errno);
  if (!S_ISREG(about.st_mode)) return absl::DataLossError("is corrupt: it is not a plain file");
  if (about.st_size > kLargestFileBytes) return absl::DataLossError("is corrupt: it is too large");
  std::string contents(about.st_size, '\0');
  for (size_t done = 0; done < contents.size();) {
    const ssize_t got = read(file.get(), &contents[done], contents.size() - done);
    if (got < 0 && errno != EINTR) return FileError("read", path, errno);
    if (got == 0) contents.resize(done);
    if (got > 0) done += got;
  }
  return contents;
}

absl::StatusOr<std::vector<Path>> ListFolder(const Path& folder, std::string_view extension) {
  std::vector<Path> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().extension() == extension) paths.push_back(entry->path());
  }
  if (error) return FileError("list", folder, error.value());
  return paths;
}

absl::Status SyncFolder(const Path& folder) {
  const Descriptor file(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // EINVAL is from a file system that has no such operation.
  if (file.is_open() && (fsync(file.get()) == 0 || errno == EINVAL)) return absl::OkStatus();
  return FileError("sync", folder, errno);
}

absl::Status Staging::Swap(const Path& target, std::optional<std::string_view> contents,
                           const Check& check) const {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    // A writer that is out of date must not void the claim of one that is not.
    if (absl::Status status = check(); !status.ok()) return status;
    const absl::StatusOr<bool> done = TrySwap(target, contents, check);
    if (!done.ok()) return done.status();
    if (*done) return SyncFolder(target.parent_path());
    // Two writers may have voided each other.
    std::this_thread::sleep_for(
        std::chrono::microseconds(std::random_device()() % (250 << attempt)));
  }
  return Contended(target);
}

absl::StatusOr<bool> Staging::TrySwap(const Path& target, std::optional<std::string_view> contents,
                                      const Check& check) const {
  // The claim is the new file, or for a removal the folder that the old one is moved into.
  const Path claim = NewClaim(target);
  const absl::Cleanup withdraw = [&] { Delete(claim); };
  const std::string_view verb = contents ? "write" : "remove";
  if (contents) {
    if (const int error = WriteAndSync(claim, *contents)) return FileError(verb, target, error);
  } else if (mkdir(claim.c_str(), kFolderMode) != 0) {
    return FileError(verb, target, errno);
  }
  if (absl::Status status = VoidRivals(claim); !status.ok()) return status;
  if (absl::Status status = check(); !status.ok()) return status;
  const Path from = contents ? claim : target;
  const Path to = contents ? target : claim / "removed";
  if (std::rename(from.c_str(), to.c_str()) == 0) return true;
  const int error = errno;
  if (error == ENOENT && access(claim.c_str(), F_OK) != 0) return false;
  return FileError(verb, target, error);
}

absl::Status Staging::VoidRivals(const Path& claim) const {
  const auto claims = ListFolder(folder_, kClaimExtension);
  if (!claims.ok()) return claims.status();
  for (const Path& other : *claims) {
    if (other == claim || other.stem().stem() != claim.stem().stem()) continue;
    // Either error means that the rival has just finished, which the check will show.
    const int error = Delete(other);
    if (error != 0 && error != ENOENT && error != ENOTEMPTY) {
      return FileError("remove", other, error);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Descriptor> Staging::CreateLocked(const Path& target) const {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const Path claim = NewClaim(target);
    const absl::Cleanup withdraw = [&] { Delete(claim); };
    Descriptor file = Create(claim);
    if (!file.is_open()) return FileError("write", target, errno);
    if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) return FileError("lock", target, errno);
    if (std::rename(claim.c_str(), target.c_str()) == 0) return file;
    const int error = errno;
    if (access(claim.c_str(), F_OK) == 0) return FileError("write", target, error);
  }
  return Contended(target);
}

void Staging::Sweep() const {
  for (const Path& claim : ListFolder(folder_, kClaimExtension).value_or(std::vector<Path>())) {
    Delete(claim);
  }
}

Path Staging::NewClaim(const Path& target) const {
  return folder_ / (target.filename().string() + "." + RandomHex() + std::string(kClaimExtension));
}

}  // namespace gradcoord::server
