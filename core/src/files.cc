#include "gradcoord/core/files.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <random>

namespace gradcoord {

namespace fs = std::filesystem;

Descriptor OpenFile(const fs::path& path, int flags) {
  return Descriptor(open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666));
}

InputFile::InputFile(const fs::path& path) : file_(OpenFile(path, O_RDONLY)) {
  if (!file_.is_open() || fstat(file_.get(), &status_) != 0) error_ = LastError();
}

size_t InputFile::ReadInto(std::span<std::byte> bytes, size_t offset) {
  size_t done = 0;
  while (done < bytes.size() && !error_) {
    const ssize_t count = pread(file_.get(), &bytes[done], bytes.size() - done, offset + done);
    if (count == 0) break;
    if (count > 0) done += count;
    if (count < 0 && errno != EINTR) error_ = LastError();
  }
  return done;
}

std::string InputFile::Read(size_t count, size_t offset) {
  std::string text(std::min(count, size()), '\0');
  text.resize(ReadInto(std::as_writable_bytes(std::span(text)), offset));
  return text;
}

size_t WriteAll(const Descriptor& file, std::span<const std::byte> bytes) {
  size_t done = 0;
  while (done < bytes.size()) {
    const ssize_t count = write(file.get(), &bytes[done], bytes.size() - done);
    if (count < 0 && errno != EINTR) break;
    if (count > 0) done += count;
  }
  return done;
}

std::error_code WriteAndSync(const Descriptor& file,
                             std::span<const std::span<const std::byte>> pieces) {
  for (const std::span<const std::byte> piece : pieces) {
    if (WriteAll(file, piece) < piece.size()) return LastError();
  }
  return fsync(file.get()) == 0 ? std::error_code() : LastError();
}

std::error_code Sync(const fs::path& path) {
  const Descriptor file = OpenFile(path, O_RDONLY);
  // EINVAL is from a file system that has no such operation.
  if (file.is_open() && (fsync(file.get()) == 0 || errno == EINVAL)) return {};
  return LastError();
}

std::vector<fs::path> ListFolder(const fs::path& folder, const std::string& pattern,
                                 std::error_code* error) {
  std::vector<fs::path> paths;
  std::error_code failure;
  for (fs::directory_iterator entry(folder, failure), end; entry != end; entry.increment(failure)) {
    if (fnmatch(pattern.c_str(), entry->path().filename().c_str(), 0) == 0) paths.push_back(*entry);
  }
  if (error != nullptr) *error = failure;
  std::ranges::sort(paths);
  return paths;
}

std::string RandomHex() {
  std::random_device random;
  std::string digits(16, '0');
  for (char& digit : digits) digit = "0123456789abcdef"[random() % 16];
  return digits;
}

}  // namespace gradcoord
