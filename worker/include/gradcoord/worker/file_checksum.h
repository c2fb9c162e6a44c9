#pragma once

#include <filesystem>

#include "absl/status/status.h"

// Checksums for files in another program's format, each in a SavedFile beside it, `NAME.sum`. Any
// thread may call these. Their errors are ArgumentErrors that name the file.
namespace gradcoord {

// Puts the file and its checksum on the disk. The checksum appears last, and at once.
absl::Status SealFile(const std::filesystem::path& path);

// Whether the file is as it was sealed.
absl::Status VerifyFile(const std::filesystem::path& path);

}  // namespace gradcoord
