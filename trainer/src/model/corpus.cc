#include "model/corpus.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "gradcoord/core/check.h"
#include "gradcoord/core/files.h"
#include "gradcoord/core/text.h"
#include "model/random.h"

namespace gradcoord::trainer {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
constexpr std::string_view kReplacement = "\ufffd";
// White space, and the Ctrl-Z that ends a DOS file.
constexpr std::string_view kTrailing = " \t\v\f\x1a";

std::string_view Trim(std::string_view line) {
  // Files that were concatenated have a mark on later lines too.
  while (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
  return line.substr(0, line.find_last_not_of(kTrailing) + 1);
}

// Byte-order marks, each one code unit long. UTF-32's little-endian mark starts with UTF-16's.
constexpr std::array<std::pair<std::string_view, const char*>, 4> kWideEncodings = {{
    {{"\xff\xfe\0\0", 4}, "UTF-32LE"},
    {{"\0\0\xfe\xff", 4}, "UTF-32BE"},
    {"\xff\xfe", "UTF-16LE"},
    {"\xfe\xff", "UTF-16BE"},
}};

// Gives UTF-8, with U+FFFD for each broken `unit` of bytes.
std::string Decode(std::string bytes, const char* encoding, size_t unit) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  GRADCOORD_CHECK(reinterpret_cast<intptr_t>(converter) != -1);
  std::string text((bytes.size() + 1) / 2 * 3, '\0');  // No two bytes give more than three.
  char* in = bytes.data();
  char* out = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  while (iconv(converter, &in, &unread, &out, &room) == static_cast<size_t>(-1)) {
    const size_t broken = std::min(unit, unread);
    in += broken;
    unread -= broken;
    out += kReplacement.copy(out, room);
    room -= kReplacement.size();
  }
  iconv_close(converter);
  text.resize(text.size() - room);
  return text;
}

// Whether over 1 in 50 bytes are controls that no encoding or layout of text uses. Compressed data
// has 1 in 15, and arrays of numbers more. A scraped text may have a few.
bool IsBinary(std::string_view bytes) {
  const auto unused = [](unsigned char c) { return c < '\a' || (c >= 0x10 && c < 0x1a); };
  const size_t count = std::ranges::count_if(bytes, unused);
  return count > std::max<size_t>(bytes.size() / 50, 1);
}

bool IsText(std::string_view bytes) {
  // An archive of text may show only in its header, and a PDF only in its first word.
  constexpr size_t kHeaderBytes = 4096;
  return !bytes.starts_with("%PDF-") && !IsBinary(bytes.substr(0, kHeaderBytes)) &&
         !IsBinary(bytes);
}

}  // namespace

Corpus::Corpus(std::string bytes) : text_(std::move(bytes)) {
  GRADCOORD_CHECK(text_.size() <= kFileBytes);
  for (const auto& [mark, encoding] : kWideEncodings) {
    if (text_.starts_with(mark)) text_ = Decode(std::move(text_), encoding, mark.size());
  }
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
  const auto refuse = [&](const std::string& problem) {
    return absl::InvalidArgumentError("the data file " + Quote(path) + " " + problem);
  };
  InputFile file(path);
  if (file.size() > kFileBytes) {
    return refuse(
        absl::StrCat("has ", file.size(), " bytes; the limit is ", kFileBytes, " (1 GiB)"));
  }
  std::string bytes = file.Read(file.size());
  if (file.error()) return refuse("cannot be read: " + file.error().message());
  if (std::error_code error; std::filesystem::is_directory(path, error)) {
    return refuse("is a directory; name a text file");
  }
  if (!file.is_regular()) {
    return refuse("is a pipe or a device; every rank reads the text, so save it to a file");
  }
  if (bytes.empty()) return refuse("is empty");
  Corpus corpus(std::move(bytes));
  if (corpus.size() == 0) return refuse("has only blank lines");
  if (!IsText(corpus.text_)) {
    return refuse(
        "is not text. If it is compressed, an archive or a document such as a .docx or a PDF, "
        "extract its text; if it is UTF-16 with no byte-order mark, save it as UTF-8");
  }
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
