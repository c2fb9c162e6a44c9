#include "staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <random>
#include <thread>
#include <tuple>

#include "absl/cleanup/cleanup.h"
#include "gradcoord/core/files.h"

namespace gradcoord::server {
namespace {

constexpr int kAttempts = 12;
constexpr int kCreate = O_WRONLY | O_CREAT | O_EXCL;

std::error_code Delete(const Path& path) {
  std::error_code error;
  std::filesystem::remove_all(path, error);
  return error;
}

absl::Status Contended(const Path& target) {
  return absl::UnavailableError("cannot write " + target.string() +
                                ": other processes keep writing it at the same moment");
}

}  // namespace

absl::Status FileError(std::string_view verb, const Path& path, std::error_code error) {
  const bool full = error.value() == ENOSPC || error.value() == EDQUOT || error.value() == EFBIG;
  return absl::UnavailableError((full ? "the store is full: cannot " : "cannot ") +
                                std::string(verb) + " " + path.string() + ": " + error.message());
}

absl::Status Staging::Swap(const Path& target, std::optional<std::string_view> contents,
                           const Check& check) const {
  return Apply(target, {contents}, check);
}

absl::Status Staging::Move(const Path& target, const Path& destination, const Check& check) const {
  return Apply(target, {std::nullopt, destination}, check);
}

absl::Status Staging::Apply(const Path& target, const Change& change, const Check& check) const {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    // A writer that is out of date must not void the claim of one that is not.
    if (absl::Status status = check(); !status.ok()) return status;
    const absl::StatusOr<bool> done = TryApply(target, change, check);
    if (!done.ok() || *done) return done.status();
    // Two writers may have voided each other.
    std::this_thread::sleep_for(
        std::chrono::microseconds(std::random_device()() % (250 << attempt)));
  }
  return Contended(target);
}

absl::StatusOr<bool> Staging::TryApply(const Path& target, const Change& change,
                                       const Check& check) const {
  const auto& [contents, destination] = change;
  // The claim is the new file, or for a removal the folder that the old one is moved into.
  const Path claim = NewClaim(target);
  const absl::Cleanup withdraw = [&] { std::ignore = Delete(claim); };
  const std::string_view verb = contents ? "write" : "remove";
  std::error_code error;
  if (contents) {
    const Descriptor file = OpenFile(claim, kCreate);
    error = file.is_open() ? WriteAndSync(file, std::array{std::as_bytes(std::span(*contents))})
                           : LastError();
  } else {
    std::filesystem::create_directory(claim, error);
  }
  if (error) return FileError(verb, target, error);

  const auto claims = ListFolder(folder_, target.filename().string() + ".*.claim", &error);
  if (error) return FileError("list", folder_, error);
  for (const Path& other : claims) {
    if (other == claim) continue;
    // Either error means that the rival has just finished, which the check will show.
    error = Delete(other);
    if (error && error.value() != ENOENT && error.value() != ENOTEMPTY) {
      return FileError("remove", other, error);
    }
  }

  if (absl::Status status = check(); !status.ok()) return status;
  std::filesystem::rename(contents ? claim : target, contents ? target : claim / "removed", error);
  if (error.value() == ENOENT && access(claim.c_str(), F_OK) != 0) return false;
  if (!error && !destination.empty())
    std::filesystem::rename(claim / "removed", destination, error);
  if (error) return FileError(verb, target, error);
  error = Sync(target.parent_path());
  if (error) return FileError("sync", target.parent_path(), error);
  return true;
}

absl::StatusOr<Descriptor> Staging::CreateLocked(const Path& target) const {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const Path claim = NewClaim(target);
    const absl::Cleanup withdraw = [&] { std::ignore = Delete(claim); };
    Descriptor file = OpenFile(claim, kCreate);
    if (!file.is_open()) return FileError("write", target, LastError());
    if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) return FileError("lock", target, LastError());
    if (std::rename(claim.c_str(), target.c_str()) == 0) return file;
    const std::error_code error = LastError();
    if (access(claim.c_str(), F_OK) == 0) return FileError("write", target, error);
  }
  return Contended(target);
}

void Staging::Sweep() const {
  for (const Path& claim : ListFolder(folder_, "*.claim")) std::ignore = Delete(claim);
}

Path Staging::NewClaim(const Path& target) const {
  return folder_ / (target.filename().string() + "." + RandomHex() + ".claim");
}

}  // namespace gradcoord::server
