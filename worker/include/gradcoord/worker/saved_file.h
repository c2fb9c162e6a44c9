#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace gradcoord {

// The container of everything that gradcoord saves: a kind, a version, sections of bytes and a
// checksum (docs/reference/formats.md). Its errors are ArgumentErrors that name the file.
class SavedFile {
 public:
  using Section = std::span<const std::byte>;

  struct Format {
    std::string_view kind;  // At most 16 bytes.
    uint32_t version;       // The one written, and the newest that can be read.
  };

  // A crash at any moment leaves at `path` either what was there or the whole new file.
  static absl::Status Write(const std::filesystem::path& path, Format format,
                            std::span<const Section> sections);

  // Reads and checks the whole file.
  static absl::StatusOr<SavedFile> Read(const std::filesystem::path& path, Format format);

  uint32_t version() const { return version_; }

  // Valid as long as this object, and each aligned for any number.
  std::span<const Section> sections() const { return sections_; }

  // The memory of the sections, which a holder may keep and write.
  const std::shared_ptr<std::byte>& memory() const { return memory_; }

  // The error for a whole file whose content cannot be used: `cannot load "PATH": PROBLEM`.
  absl::Status Refuse(const std::string& problem) const;

 private:
  SavedFile() = default;

  std::filesystem::path path_;
  uint32_t version_ = 0;
  std::shared_ptr<std::byte> memory_;
  std::vector<Section> sections_;
};

}  // namespace gradcoord
