#pragma once

#include <optional>
#include <span>
#include <string>

// Lines of a token file that have a token's syntax and are something else. Taken for tokens they
// would be good for every job, and easy to guess. Any thread may call this.
namespace gradcoord::credentials {

struct TokenLine {
  int number;
  std::string token;
  bool bare;  // It has no job names and no comment, either of which shows that it is meant.
};

struct StrayLine {
  int number;
  std::string problem;  // It never quotes the line.
};

// The first of a file's `lines` that is too short, a heading, or the rest of a wrapped line.
std::optional<StrayLine> FindStrayLine(std::span<const TokenLine> lines);

}  // namespace gradcoord::credentials
