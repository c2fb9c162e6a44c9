#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/credentials/file.h"

// The token file, which says who may use which jobs. These are plain values, for any thread.
namespace gradcoord::credentials {

inline constexpr size_t kTokensPerFile = 4096;
inline constexpr size_t kShortestToken = 16;  // In a file.

struct JobName {
  std::string text;
  bool prefix = false;
};

struct ScopedToken {
  std::string token;
  std::vector<JobName> jobs;  // With none, it is for all.

  bool Allows(std::string_view job) const;
};

// At least one token. A line that may be a heading or a part of a token is refused. An error gives
// a line's number and never its text. A token is printable ASCII with no space or quote. In a job's
// name, a backslash escapes a quote or a backslash.
//
//     # A comment.
//     TOKEN
//     TOKEN "a job" "a prefix/"*  # Another.
absl::StatusOr<std::vector<ScopedToken>> ParseTokens(const File& file);

}  // namespace gradcoord::credentials
