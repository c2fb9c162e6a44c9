#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradcoord::credentials {

inline constexpr size_t kFileBytes = size_t{1} << 20;

// The text of a token or PEM file, and what to call it in an error.
struct File {
  std::string name;  // `the TLS key "tls.key"`
  std::string text;
  bool regular = true;  // A pipe can be read only once.

  // INVALID_ARGUMENT: the name, then `problem`.
  absl::Status Error(const std::string& problem) const;

  bool operator==(const File&) const = default;
};

// Opening a pipe a second time would wait for ever, so only a caller that will not may allow one.
enum class Pipes { kRefused, kAllowed };

// Reads UTF-8 text, and drops a byte-order mark. `what` is "TLS key", say.
absl::StatusOr<File> ReadFile(std::string_view what, const std::string& path,
                              Pipes pipes = Pipes::kRefused);

}  // namespace gradcoord::credentials
