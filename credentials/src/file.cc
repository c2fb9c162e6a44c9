#include "gradcoord/credentials/file.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <system_error>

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
  const std::unique_ptr<FILE, int (*)(FILE*)> source(std::fopen(path.c_str(), "re"), std::fclose);
  std::array<char, 8192> block;
  while (source && std::feof(source.get()) == 0 && std::ferror(source.get()) == 0) {
    file.text.append(block.data(), std::fread(block.data(), 1, block.size(), source.get()));
    if (file.text.size() > kFileBytes) return file.Error("is over the limit of 1 MiB");
  }
  if (!source || std::ferror(source.get()) != 0) {
    return file.Error("cannot be read: " + std::generic_category().message(errno));
  }
  if (file.text.find('\0') != std::string::npos) {
    return file.Error("is binary or UTF-16; it must be plain UTF-8 text");
  }
  if (constexpr std::string_view kMark = "\xEF\xBB\xBF"; file.text.starts_with(kMark)) {
    file.text.erase(0, kMark.size());
  }
  return file;
}

}  // namespace gradcoord::credentials
