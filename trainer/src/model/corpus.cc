#include "model/corpus.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "gradcoord/core/check.h"
#include "gradcoord/core/descriptor.h"
#include "gradcoord/core/text.h"
#include "model/encoding.h"
#include "model/random.h"

namespace gradcoord::trainer {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
// White space, and the Ctrl-Z that ends a DOS file.
constexpr std::string_view kTrailing = " \t\v\f\x1a";

std::string_view Trim(std::string_view line) {
  // Files that were concatenated have a mark on later lines too.
  while (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
  return line.substr(0, line.find_last_not_of(kTrailing) + 1);
}

absl::Status Refuse(const std::string& path, const std::string& problem) {
  return absl::InvalidArgumentError("the data file " + Quote(path) + " " + problem);
}

absl::Status Unreadable(const std::string& path) {
  return Refuse(path, absl::StrCat("cannot be read: ", std::strerror(errno)));
}

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  // Without O_NONBLOCK, opening a FIFO would wait for a writer.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info {};
  if (!file.is_open() || fstat(file.get(), &info) != 0) return Unreadable(path);
  if (S_ISDIR(info.st_mode)) return Refuse(path, "is a directory; name a text file");
  if (!S_ISREG(info.st_mode)) {
    return Refuse(path, "is a pipe or a device; every rank reads the text, so save it to a file");
  }
  if (static_cast<size_t>(info.st_size) > Corpus::kFileBytes) {
    return Refuse(path, absl::StrCat("has ", info.st_size, " bytes; the limit is ",
                                     Corpus::kFileBytes, " (1 GiB)"));
  }
  std::string bytes(info.st_size, '\0');
  size_t filled = 0;
  while (filled < bytes.size()) {
    const ssize_t count = read(file.get(), &bytes[filled], bytes.size() - filled);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return Unreadable(path);
    filled += std::max<ssize_t>(count, 0);
  }
  bytes.resize(filled);
  return bytes;
}

}  // namespace

Corpus::Corpus(std::string bytes) {
  GRADCOORD_CHECK(bytes.size() <= kFileBytes);
  text_ = NarrowText(std::move(bytes));
  // Documents move toward the front of the buffer that they came in, so the text is held once.
  size_t kept = 0;
  for (const char *next = text_.data(), *const end = next + text_.size(); next < end;) {
    // CRLF reads as two line ends, and the blank line between them is dropped.
    const char* line_end = std::find_if(next, end, [](char c) { return c == '\n' || c == '\r'; });
    const std::string_view line = Trim({next, line_end});
    std::memmove(&text_[kept], line.data(), line.size());
    for (const size_t last = kept + line.size(); kept < last;) {
      kept = std::min(kept + kDocumentBytes, last);
      ends_.push_back(kept);
    }
    next = line_end + 1;
  }
  text_.resize(kept);
}

absl::StatusOr<Corpus> Corpus::Load(const std::string& path) {
  absl::StatusOr<std::string> bytes = ReadFile(path);
  if (!bytes.ok()) return bytes.status();
  if (bytes->empty()) return Refuse(path, "is empty");
  Corpus corpus(*std::move(bytes));
  if (corpus.size() == 0) return Refuse(path, "has only blank lines");
  return corpus;
}

std::string_view Corpus::operator[](size_t index) const {
  const size_t begin = index == 0 ? 0 : ends_[index - 1];
  return {&text_[begin], ends_[index] - begin};
}

uint64_t Corpus::Fingerprint() const {
  uint64_t hash = size();
  for (size_t index = 0; index < size(); ++index) {
    const std::string_view document = (*this)[index];
    hash = Random::Mix(hash + document.size());
    for (const char c : document) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  }
  return Random::Mix(hash);
}

}  // namespace gradcoord::trainer
