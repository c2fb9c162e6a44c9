#include "gradcoord/credentials/token_file.h"

#include <algorithm>
#include <map>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/token.h"

namespace gradcoord::credentials {
namespace {

bool IsBlank(char c) { return c == ' ' || c == '\t'; }

// Each of these takes its piece off the front of `rest`.

std::string_view TakeLine(std::string_view& rest) {
  const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
  rest.remove_prefix(line.size());
  if (!rest.empty()) rest.remove_prefix(rest.starts_with("\r\n") ? 2 : 1);
  return line;
}

absl::Status TakeName(std::string_view& rest, JobScope::Name& name) {
  // Bare words are refused, or a stray sentence would make its first word a token.
  if (rest[0] != '"') {
    return absl::InvalidArgumentError(
        "a token has no spaces inside it, and job names after it go in double quotes, as in "
        "TOKEN \"run1\" \"team-a/\"*");
  }
  size_t at = 1;
  for (; at < rest.size() && rest[at] != '"'; ++at) {
    if (rest[at] == '\\' && (++at == rest.size() || (rest[at] != '"' && rest[at] != '\\'))) {
      return absl::InvalidArgumentError(R"(in a job name, a backslash must start \" or \\)");
    }
    name.text += rest[at];
  }
  if (at == rest.size()) return absl::InvalidArgumentError("a job name has no closing quote");
  rest.remove_prefix(at + 1);
  name.prefix = rest.starts_with('*');
  if (name.prefix) rest.remove_prefix(1);
  if (!rest.empty() && !IsBlank(rest[0])) {
    return absl::InvalidArgumentError("only spaces may come between job names");
  }
  if (name.text.empty() || name.text.size() > limits::kNameBytes || !IsUtf8(name.text)) {
    return absl::InvalidArgumentError("a job name must be 1 to " +
                                      std::to_string(limits::kNameBytes) + " bytes of UTF-8");
  }
  if (!name.prefix && name.text.ends_with('*')) {
    return absl::InvalidArgumentError(
        "the * of a prefix goes after the closing quote, as in \"team-a/\"*");
  }
  return absl::OkStatus();
}

absl::Status ParseLine(std::string_view rest, ScopedToken& entry) {
  entry.token = rest.substr(0, rest.find_first_of(" \t"));
  if (auto problem = CheckToken(entry.token)) return absl::InvalidArgumentError(*problem);
  // Without this, a missing token or space would give a guessable token, or one for every job.
  if (entry.token.find('"') != std::string::npos) {
    return absl::InvalidArgumentError(
        "a line starts with a token, which has no quotes in it or round it");
  }
  rest.remove_prefix(entry.token.size());
  while (!(rest = Trim(rest)).empty() && rest[0] != '#') {
    if (absl::Status status = TakeName(rest, entry.jobs.names.emplace_back()); !status.ok()) {
      return status;
    }
  }
  return absl::OkStatus();
}

}  // namespace

bool JobScope::Has(std::string_view job) const {
  return names.empty() || std::any_of(names.begin(), names.end(), [&](const Name& name) {
           return name.prefix ? job.starts_with(name.text) : job == name.text;
         });
}

absl::StatusOr<std::vector<ScopedToken>> ParseTokens(const File& file) {
  std::vector<ScopedToken> tokens;
  std::map<std::string, int> lines;
  std::string_view rest = file.text;
  for (int number = 1; !rest.empty(); ++number) {
    const std::string_view line = Trim(TakeLine(rest));
    if (line.empty() || line[0] == '#') continue;
    if (line.starts_with("-----BEGIN")) return file.Error("is a PEM file, not a list of tokens");
    ScopedToken entry;
    const std::string wrong = "is wrong on line " + std::to_string(number) + ": ";
    if (const absl::Status status = ParseLine(line, entry); !status.ok()) {
      return file.Error(wrong + std::string{status.message()});
    }
    if (const auto [first, fresh] = lines.emplace(entry.token, number); !fresh) {
      return file.Error(wrong + "its token is on line " + std::to_string(first->second) +
                        " too; list all of a token's jobs on one line");
    }
    if (tokens.size() == kTokensPerFile) {
      return file.Error("is over the limit of " + std::to_string(kTokensPerFile) + " tokens");
    }
    tokens.push_back(std::move(entry));
  }
  if (tokens.empty()) return file.Error("has no token (a line that starts with # is a comment)");
  return tokens;
}

}  // namespace gradcoord::credentials
