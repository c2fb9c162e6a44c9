#include "gradcoord/worker/saved_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <new>
#include <optional>
#include <system_error>

#include "gradcoord/client/status.h"
#include "gradcoord/core/check.h"
#include "gradcoord/core/files.h"
#include "gradcoord/core/text.h"

namespace gradcoord {
namespace {

using Problem = std::optional<std::string>;
using Section = SavedFile::Section;
using std::to_string;

static_assert(std::endian::native == std::endian::little, "saved files are little-endian");

// The high byte and the line ends show up a transfer that treated the file as text.
constexpr std::array<char, 8> kMagic = {'\x89', 'G', 'C', 'D', '\r', '\n', '\x1a', '\n'};

// Followed by each section's length in 8 bytes, the sections, and a CRC-32 of all that came before.
struct Header {
  std::array<char, 8> magic = kMagic;
  std::array<char, 16> kind{};
  uint32_t version = 0;
  uint32_t sections = 0;
  uint64_t file_bytes = 0;
};
static_assert(sizeof(Header) == 40);

uint32_t Checksum(uint32_t crc, Section bytes) {
  // Given a null pointer, zlib starts again.
  return bytes.empty() ? crc
                       : crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

absl::Status FileError(const char* verb, const std::filesystem::path& path,
                       const std::string& problem) {
  return ToStatus({ErrorKind::kArgument, std::string("cannot ") + verb + " \"" +
                                             Printable(path.string(), 1024) + "\": " + problem});
}

std::error_code WriteContent(const Descriptor& file, SavedFile::Format format,
                             std::span<const Section> sections) {
  Header header{.version = format.version, .sections = static_cast<uint32_t>(sections.size())};
  GRADCOORD_CHECK(format.kind.size() <= header.kind.size());
  format.kind.copy(header.kind.data(), header.kind.size());
  std::vector<uint64_t> lengths;
  header.file_bytes = sizeof header + sizeof(uint32_t);
  for (const Section section : sections) {
    lengths.push_back(section.size());
    header.file_bytes += sizeof(uint64_t) + section.size();
  }
  std::vector<Section> pieces = {BytesOf(header), std::as_bytes(std::span(lengths))};
  pieces.insert(pieces.end(), sections.begin(), sections.end());
  uint32_t crc = 0;
  for (const Section piece : pieces) crc = Checksum(crc, piece);
  pieces.push_back(BytesOf(crc));
  return ftruncate(file.get(), 0) == 0 ? WriteAndSync(file, pieces) : LastError();
}

// Whether `fd` is the only writer of the file at `path`. File systems without locks are trusted.
bool Claim(int fd, const std::filesystem::path& path) {
  if (flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
  struct stat held {};
  struct stat named {};
  return fstat(fd, &held) == 0 && stat(path.c_str(), &named) == 0 && held.st_ino == named.st_ino;
}

// Looks at the header alone, so that a large foreign file is refused quickly.
Problem ReadHeader(InputFile& file, Header& header) {
  const size_t size = file.size();
  if (size > 0) file.ReadInto(std::as_writable_bytes(std::span(&header, 1)));
  if (file.error()) return file.error().message();
  if (!file.is_regular()) return "it is not a regular file";
  if (size == 0) return "it is empty";
  if (header.magic != kMagic) return "it is not a gradcoord file";
  if (size < sizeof header + sizeof(uint32_t)) return "it is truncated, inside its header";
  if (size == header.file_bytes) return std::nullopt;
  return (size < header.file_bytes ? "it is truncated: it has " : "it is corrupt: it has ") +
         to_string(size) + " bytes, and its header says " + to_string(header.file_bytes);
}

Problem CheckContent(const Header& header, Section bytes, SavedFile::Format format,
                     std::vector<Section>& sections) {
  Section body = bytes.first(bytes.size() - sizeof(uint32_t));
  const uint32_t crc = Checksum(0, body);
  if (std::memcmp(&crc, &bytes[body.size()], sizeof crc) != 0) {
    return "it is corrupt: its checksum does not match";
  }
  const std::string_view kind(header.kind.data(), strnlen(header.kind.data(), header.kind.size()));
  if (kind != format.kind) return "it holds a " + Quote(kind) + ", not a " + Quote(format.kind);
  if (header.version == 0 || header.version > format.version) {
    return "its format version is " + to_string(header.version) +
           ", and this release reads up to " + to_string(format.version);
  }
  body = body.subspan(sizeof header);
  const char* misfit = "it is corrupt: its sections do not fill it";
  if (header.sections > body.size() / sizeof(uint64_t)) return misfit;
  Section rest = body.subspan(header.sections * sizeof(uint64_t));
  for (size_t i = 0; i < header.sections; ++i) {
    uint64_t length = 0;
    std::memcpy(&length, &body[i * sizeof length], sizeof length);
    if (length > rest.size()) return misfit;
    sections.push_back(rest.first(length));
    rest = rest.subspan(length);
  }
  return rest.empty() ? Problem() : misfit;
}

}  // namespace

absl::Status SavedFile::Write(const std::filesystem::path& path, Format format,
                              std::span<const Section> sections) {
  const auto refuse = [&](const std::string& problem) { return FileError("save", path, problem); };
  if (!path.has_filename()) return refuse("the path does not end in a file name");
  // One fixed name, so that what a crash leaves is reused and does not pile up.
  const std::filesystem::path draft = path.string() + ".tmp";
  const Descriptor file = OpenFile(draft, O_WRONLY | O_CREAT | O_NOFOLLOW);
  if (!file.is_open()) return refuse(LastError().message());
  if (!Claim(file.get(), draft)) return refuse("another writer is saving to the same path");
  std::error_code error = WriteContent(file, format, sections);
  if (!error) std::filesystem::rename(draft, path, error);
  if (error) {
    unlink(draft.c_str());
    return refuse(error.message());
  }
  // A folder that may be written but not read cannot be synced.
  error = Sync(path.parent_path() / ".");
  return error && error.value() != EACCES ? refuse(error.message()) : absl::OkStatus();
}

absl::StatusOr<SavedFile> SavedFile::Read(const std::filesystem::path& path, Format format) {
  SavedFile saved;
  saved.path_ = path;
  InputFile file(path);
  Header header;
  if (Problem problem = ReadHeader(file, header)) return saved.Refuse(*problem);
  saved.bytes_.reset(new (std::nothrow) std::byte[header.file_bytes]);
  if (saved.bytes_ == nullptr) return saved.Refuse("it does not fit in memory");
  const std::span bytes(saved.bytes_.get(), header.file_bytes);
  if (file.ReadInto(bytes) < bytes.size()) {
    return saved.Refuse(file.error() ? file.error().message() : "it shrank while it was read");
  }
  if (Problem problem = CheckContent(header, bytes, format, saved.sections_)) {
    return saved.Refuse(*problem);
  }
  saved.version_ = header.version;
  return saved;
}

absl::Status SavedFile::Refuse(const std::string& problem) const {
  return FileError("load", path_, problem);
}

}  // namespace gradcoord
