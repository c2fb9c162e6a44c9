#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <system_error>
#include <vector>

#include "gradcoord/core/descriptor.h"

// Reading, writing, syncing and listing, for all that gradcoord keeps on a disk. The standard
// streams can neither sync nor say why they failed. Any thread may call these, and the caller words
// the errors.
namespace gradcoord {

// That of errno.
inline std::error_code LastError() { return {errno, std::generic_category()}; }

// A value as it lies in memory.
template <typename Plain>
std::span<const std::byte> BytesOf(const Plain& value) {
  return std::as_bytes(std::span(&value, 1));
}

// Takes open's flags. It does not wait for the other end of a pipe that was named by mistake.
Descriptor OpenFile(const std::filesystem::path& path, int flags);

// One file, whatever is renamed to its path meanwhile. It is a local value of its reader's.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  // The first failure, to open or to read.
  const std::error_code& error() const { return error_; }

  bool is_regular() const { return S_ISREG(status_.st_mode); }
  size_t size() const { return is_regular() ? status_.st_size : 0; }

  // Both stop early at the end of the file, and at a failure. The first returns the count.
  size_t ReadInto(std::span<std::byte> bytes, size_t offset = 0);
  std::string Read(size_t count, size_t offset = 0);

 private:
  Descriptor file_;
  struct stat status_ {};
  std::error_code error_;
};

// Returns how many bytes were written. If that is not all, errno says why.
size_t WriteAll(const Descriptor& file, std::span<const std::byte> bytes);

// Returns once the pieces are on the disk.
std::error_code WriteAndSync(const Descriptor& file,
                             std::span<const std::span<const std::byte>> pieces);

// Puts a file's contents, or the names in a folder, on the disk.
std::error_code Sync(const std::filesystem::path& path);

// The entries whose names match a shell's `pattern`, sorted. After an error there may be more.
std::vector<std::filesystem::path> ListFolder(const std::filesystem::path& folder,
                                              const std::string& pattern,
                                              std::error_code* error = nullptr);

// Sixteen digits, for a name that no other writer uses.
std::string RandomHex();

}  // namespace gradcoord
