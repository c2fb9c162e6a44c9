#include "gradcoord/worker/saved_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <cstring>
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

constexpr size_t kAlignment = 64;
// Bytes are summed a block at a time, while they are in the cache for their reading or writing.
constexpr size_t kBlockSize = size_t{256} << 10;
constexpr size_t kFlushSize = 16 * kBlockSize;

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
  if (ftruncate(file.get(), 0) != 0) return LastError();
  // Whole blocks spare the kernel a call for each small section, and any page that is half written.
  std::vector<std::byte> block;
  block.reserve(std::min<size_t>(kBlockSize, header.file_bytes));
  size_t written = 0;
  for (Section piece : pieces) {
    while (!piece.empty()) {
      const Section part = piece.first(std::min(piece.size(), kBlockSize - block.size()));
      piece = piece.subspan(part.size());
      block.insert(block.end(), part.begin(), part.end());
      if (block.size() < kBlockSize) continue;
      crc = Checksum(crc, block);
      if (WriteAll(file, block) < kBlockSize) return LastError();
      block.clear();
      // The disk works while the rest is summed. Only the last sync promises anything.
      written += kBlockSize;
      if (written % kFlushSize == 0) {
        sync_file_range(file.get(), written - kFlushSize, kFlushSize, SYNC_FILE_RANGE_WRITE);
      }
    }
  }
  crc = Checksum(crc, block);
  return WriteAndSync(file, std::array{Section(block), BytesOf(crc)});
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

Problem CheckFormat(const Header& header, SavedFile::Format format) {
  const std::string_view kind(header.kind.data(), strnlen(header.kind.data(), header.kind.size()));
  if (kind != format.kind) return "it holds a " + Quote(kind) + ", not a " + Quote(format.kind);
  if (header.version == 0 || header.version > format.version) {
    return "its format version is " + to_string(header.version) +
           ", and this release reads up to " + to_string(format.version);
  }
  return std::nullopt;
}

size_t RoundedUp(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Null if there is no room. To fault in small pages would take longer than to read the file.
std::shared_ptr<std::byte> Allocate(size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t unit = bytes < kHugePage ? kAlignment : kHugePage;
  void* memory = std::aligned_alloc(unit, RoundedUp(bytes, unit));
  if (memory != nullptr && unit == kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), [](std::byte* held) { std::free(held); }};
}

// Each section's length, or nothing if they do not fill the file.
std::optional<std::vector<uint64_t>> ReadLengths(InputFile& file, const Header& header) {
  uint64_t rest = header.file_bytes - sizeof header - sizeof(uint32_t);
  if (header.sections > rest / sizeof(uint64_t)) return std::nullopt;
  std::vector<uint64_t> lengths(header.sections);
  rest -= file.ReadInto(std::as_writable_bytes(std::span(lengths)), sizeof header);
  for (const uint64_t length : lengths) {
    if (length > rest) return std::nullopt;
    rest -= length;
  }
  return rest == 0 ? std::optional(std::move(lengths)) : std::nullopt;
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
  const std::optional<std::vector<uint64_t>> lengths = ReadLengths(file, header);
  uint32_t crc = Checksum(0, BytesOf(header));
  size_t offset = sizeof header;
  if (lengths) {
    crc = Checksum(crc, std::as_bytes(std::span(*lengths)));
    offset += lengths->size() * sizeof(uint64_t);
  }
  // Without lengths the rest is read as one piece, since a wrong checksum is the better reason.
  const size_t end = header.file_bytes - sizeof crc;
  const std::vector<uint64_t> pieces = lengths.value_or(std::vector<uint64_t>{end - offset});
  saved.memory_ = Allocate(header.file_bytes + pieces.size() * kAlignment);
  if (saved.memory_ == nullptr) return saved.Refuse("it does not fit in memory");
  std::byte* next = saved.memory_.get();
  for (const uint64_t length : pieces) {
    for (size_t done = 0; done < length; done += kBlockSize) {
      const std::span block(next + done, std::min(kBlockSize, length - done));
      offset += file.ReadInto(block, offset);
      crc = Checksum(crc, block);
    }
    saved.sections_.emplace_back(next, length);
    next += RoundedUp(length, kAlignment);
  }
  uint32_t wanted = 0;
  offset += file.ReadInto(std::as_writable_bytes(std::span(&wanted, 1)), end);
  if (file.error() || offset < header.file_bytes) {
    return saved.Refuse(file.error() ? file.error().message() : "it shrank while it was read");
  }
  if (crc != wanted) return saved.Refuse("it is corrupt: its checksum does not match");
  if (Problem problem = CheckFormat(header, format)) return saved.Refuse(*problem);
  if (!lengths) return saved.Refuse("it is corrupt: its sections do not fill it");
  saved.version_ = header.version;
  return saved;
}

absl::Status SavedFile::Refuse(const std::string& problem) const {
  return FileError("load", path_, problem);
}

}  // namespace gradcoord
