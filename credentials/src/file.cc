#include "gradcoord/credentials/file.h"

#include <fcntl.h>

#include <array>
#include <filesystem>

#include "gradcoord/core/files.h"
#include "gradcoord/core/text.h"

namespace gradcoord::credentials {

absl::Status File::Error(const std::string& problem) const {
  return absl::InvalidArgumentError(name + " " + problem);
}

absl::StatusOr<File> ReadFile(std::string_view what, const std::string& path, Pipes pipes) {
  File file{"the " + std::string{what} + " \"" + Printable(path, 1024) + "\""};
  std::error_code ignored;
  file.regular = !std::filesystem::is_other(path, ignored);
  if (!file.regular && pipes == Pipes::kRefused) {
    return file.Error("must be a regular file: each new connection reads it");
  }
  // InputFile cannot read a pipe.
  const Descriptor source(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 8192> block;
  ssize_t count = -1;
  while (source.is_open() && file.text.size() <= kFileBytes &&
         (count = TEMP_FAILURE_RETRY(read(source.get(), block.data(), block.size()))) > 0) {
    file.text.append(block.data(), count);
  }
  if (count < 0) return file.Error("cannot be read: " + LastError().message());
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
