#include "gradcoord/credentials/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "gradcoord/core/text.h"

namespace gradcoord::credentials {

absl::Status File::Error(const std::string& problem) const {
  return absl::InvalidArgumentError(name + " " + problem);
}

absl::StatusOr<File> ReadFile(std::string_view what, const std::string& path) {
  File file{"the " + std::string{what} + " \"" + Printable(path, 1024) + "\""};
  const auto unreadable = [&](int error) {
    return file.Error("cannot be read: " + std::generic_category().message(error));
  };
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return unreadable(errno);
  struct stat facts = {};
  file.regular = fstat(fd, &facts) == 0 && S_ISREG(facts.st_mode);
  std::array<char, 8192> buffer;
  int error = 0;
  while (error == 0 && file.text.size() <= kFileBytes) {
    const ssize_t got = read(fd, buffer.data(), buffer.size());
    if (got == 0) break;
    if (got > 0) file.text.append(buffer.data(), got);
    if (got < 0 && errno != EINTR) error = errno;
  }
  close(fd);
  if (error != 0) return unreadable(error);
  if (file.text.size() > kFileBytes) return file.Error("is over the limit of 1 MiB");
  if (file.text.find('\0') != std::string::npos) {
    return file.Error("is binary or UTF-16; it must be plain UTF-8 text");
  }
  if (constexpr std::string_view kMark = "\xEF\xBB\xBF"; file.text.starts_with(kMark)) {
    file.text.erase(0, kMark.size());
  }
  return file;
}

}  // namespace gradcoord::credentials
