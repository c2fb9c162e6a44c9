#include "gradcoord/worker/file_checksum.h"

#include <fcntl.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "gradcoord/client/status.h"
#include "gradcoord/core/files.h"
#include "gradcoord/core/text.h"
#include "gradcoord/worker/saved_file.h"

namespace gradcoord {
namespace {

constexpr SavedFile::Format kChecksumFile = {"checksum", 1};
constexpr size_t kBlockBytes = size_t{256} << 10;

struct Seal {
  uint64_t bytes = 0;
  uint64_t crc = 0;
};

absl::Status Refuse(const std::filesystem::path& path, const std::string& problem) {
  return ToStatus({ErrorKind::kArgument, Quote(path.filename().string()) + " " + problem});
}

absl::StatusOr<Seal> SumOf(const std::filesystem::path& path) {
  InputFile file(path);
  std::vector<std::byte> block(std::min(kBlockBytes, file.size()));
  Seal sum;
  while (sum.bytes < file.size()) {
    const size_t count = file.ReadInto(block, sum.bytes);
    if (count == 0) break;
    sum = {sum.bytes + count,
           crc32_z(sum.crc, reinterpret_cast<const Bytef*>(block.data()), count)};
  }
  if (file.error()) return Refuse(path, "cannot be read: " + file.error().message());
  return sum;
}

}  // namespace

absl::Status SealFile(const std::filesystem::path& path) {
  // The disk works while the file is summed. Only the sync promises anything.
  sync_file_range(OpenFile(path, O_RDONLY).get(), 0, 0, SYNC_FILE_RANGE_WRITE);
  const absl::StatusOr<Seal> sum = SumOf(path);
  if (!sum.ok()) return sum.status();
  if (const std::error_code error = Sync(path)) {
    return Refuse(path, "cannot be written: " + error.message());
  }
  return SavedFile::Write(path.string() + ".sum", kChecksumFile, std::array{BytesOf(*sum)});
}

absl::Status VerifyFile(const std::filesystem::path& path) {
  const absl::StatusOr<SavedFile> sealed = SavedFile::Read(path.string() + ".sum", kChecksumFile);
  if (!sealed.ok()) return sealed.status();
  const absl::StatusOr<Seal> sum = SumOf(path);
  if (!sum.ok()) return sum.status();
  if (sealed->sections().size() != 1 || !std::ranges::equal(sealed->sections()[0], BytesOf(*sum))) {
    return Refuse(path, "is damaged: its checksum does not match");
  }
  return absl::OkStatus();
}

}  // namespace gradcoord
