#include "gradcoord/credentials/token_file.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "stray_lines.h"

namespace gradcoord::credentials {
namespace {

// Takes a name off the front of `rest`. This and the next say what is wrong, or nothing.
std::optional<std::string> TakeName(std::string_view& rest, JobName& name) {
  // Bare words are refused, or a stray sentence would make its first word a token.
  if (rest[0] != '"') {
    return "a token has no spaces inside it, and job names after it go in double quotes, as in "
           "TOKEN \"run1\" \"team-a/\"*";
  }
  size_t at = 1;
  for (; at < rest.size() && rest[at] != '"'; ++at) {
    if (rest[at] == '\\' && (++at == rest.size() || (rest[at] != '"' && rest[at] != '\\'))) {
      return R"(in a job name, a backslash must start \" or \\)";
    }
    name.text += rest[at];
  }
  if (at == rest.size()) return "a job name has no closing quote";
  rest.remove_prefix(at + 1);
  name.prefix = rest.starts_with('*');
  if (name.prefix) rest.remove_prefix(1);
  if (!rest.empty() && rest[0] != ' ' && rest[0] != '\t') {
    return "only spaces may come between job names";
  }
  if (name.text.empty() || name.text.size() > limits::kNameBytes || !IsUtf8(name.text)) {
    return "a job name must be 1 to " + std::to_string(limits::kNameBytes) + " bytes of UTF-8";
  }
  if (!name.prefix && name.text.ends_with('*')) {
    return "the * of a prefix goes after the closing quote, as in \"team-a/\"*";
  }
  return std::nullopt;
}

std::optional<std::string> ParseLine(std::string_view rest, ScopedToken& entry) {
  entry.token = rest.substr(0, rest.find_first_of(" \t"));
  if (auto problem = CheckToken(entry.token)) return problem;
  // Without this, a missing token or space would give a guessable token, or one for every job.
  if (entry.token.find('"') != std::string::npos) {
    return "a line starts with a token, which has no quotes in it or round it";
  }
  rest.remove_prefix(entry.token.size());
  while (!(rest = Trim(rest)).empty() && rest[0] != '#') {
    if (auto problem = TakeName(rest, entry.jobs.emplace_back())) return problem;
  }
  return std::nullopt;
}

}  // namespace

bool ScopedToken::Allows(std::string_view job) const {
  return jobs.empty() || std::ranges::any_of(jobs, [&](const JobName& name) {
           return name.prefix ? job.starts_with(name.text) : job == name.text;
         });
}

absl::StatusOr<std::vector<ScopedToken>> ParseTokens(const File& file) {
  std::vector<ScopedToken> tokens;
  std::vector<TokenLine> lines;
  std::map<std::string, int> numbers;
  const auto wrong = [&](int line, const std::string& problem) {
    return file.Error("is wrong on line " + std::to_string(line) + ": " + problem);
  };
  const std::string text = absl::StrReplaceAll(file.text, {{"\r\n", "\n"}, {"\r", "\n"}});
  int number = 0;
  for (const auto whole : absl::StrSplit(text, '\n')) {
    ++number;
    const std::string_view line = Trim({whole.data(), whole.size()});
    if (line.empty() || line[0] == '#') continue;
    if (line.starts_with("-----BEGIN")) return file.Error("is a PEM file, not a list of tokens");
    ScopedToken entry;
    if (const auto problem = ParseLine(line, entry)) return wrong(number, *problem);
    if (const auto [first, fresh] = numbers.emplace(entry.token, number); !fresh) {
      return wrong(number, "its token is on line " + std::to_string(first->second) +
                               " too; list all of a token's jobs on one line");
    }
    if (tokens.size() == kTokensPerFile) {
      return file.Error("is over the limit of " + std::to_string(kTokensPerFile) + " tokens");
    }
    lines.push_back({number, entry.token, entry.token.size() == line.size()});
    tokens.push_back(std::move(entry));
  }
  if (const auto stray = FindStrayLine(lines)) return wrong(stray->number, stray->problem);
  if (tokens.empty()) return file.Error("has no token (a line that starts with # is a comment)");
  return tokens;
}

}  // namespace gradcoord::credentials
