#include "stray_lines.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "gradcoord/credentials/token_file.h"

namespace gradcoord::credentials {
namespace {

// Where xxd, openssl, mail, base64 and terminals break a line.
constexpr std::array<size_t, 5> kWrapColumns = {60, 64, 72, 76, 80};
constexpr size_t kLongestLabel = 6;  // Such as "k8s" or "2025Q3".

// "token", "TOKEN", "AccessToken" or a part of a date.
bool IsWord(absl::string_view word) {
  using absl::ascii_islower, absl::ascii_isupper;
  if (std::ranges::all_of(word, absl::ascii_isdigit)) return word.size() <= 4;
  if (std::ranges::all_of(word, ascii_isupper)) return true;
  // With more, one random token in a few thousand would pass for words.
  if (std::ranges::count_if(word, ascii_isupper) > 4) return false;
  for (size_t i = 0; i < word.size(); ++i) {
    const bool capital = ascii_isupper(word[i]) && i + 2 < word.size() &&
                         ascii_islower(word[i + 1]) && ascii_islower(word[i + 2]);
    if (!capital && !ascii_islower(word[i])) return false;
  }
  return true;
}

// Whether it is words, punctuation and a few short labels, which a random token almost never is.
bool IsWords(const TokenLine& line) {
  std::string spaced = line.token;
  std::ranges::replace_if(spaced, absl::ascii_ispunct, ' ');
  const bool may_be_base64 = line.token.find_first_of("+/") != std::string::npos;
  size_t in_words = 0;
  for (const absl::string_view word : absl::StrSplit(spaced, ' ', absl::SkipEmpty())) {
    const bool is_label = word.size() <= kLongestLabel && !may_be_base64 &&
                          (std::ranges::none_of(word, absl::ascii_islower) ||
                           std::ranges::none_of(word, absl::ascii_isupper));
    if (!IsWord(word) && !is_label) return false;
    if (IsWord(word)) in_words += word.size();
  }
  return 2 * in_words >= static_cast<size_t>(std::ranges::count_if(spaced, absl::ascii_isalnum));
}

// Words may be a pass phrase, unless they are decorated or stand beside random tokens.
bool IsHeading(const TokenLine& line, bool beside_random) {
  const bool decorated =
      absl::ascii_ispunct(line.token.front()) || absl::ascii_ispunct(line.token.back());
  const std::string ends = {line.token.front(), line.token.back()};
  if (line.bare && (ends == "[]" || ends == "<>" || ends == "$}" || ends == "==")) return true;
  return line.bare && (decorated || beside_random) && IsWords(line);
}

bool Continues(const TokenLine& first, const TokenLine& next) {
  const size_t width = first.token.size();
  // The manual's own recipe gives these, whole.
  if (width == 64 && std::ranges::all_of(first.token, absl::ascii_isxdigit)) return false;
  return first.bare && next.number == first.number + 1 && next.token.size() < width &&
         std::ranges::count(kWrapColumns, width) > 0 && !first.token.ends_with('=');
}

}  // namespace

std::optional<StrayLine> FindStrayLine(std::span<const TokenLine> lines) {
  const bool has_random = !std::ranges::all_of(lines, IsWords);
  for (size_t i = 0; i < lines.size(); ++i) {
    const TokenLine& line = lines[i];
    if (line.token.size() < kShortestToken) {
      return StrayLine{line.number,
                       absl::StrCat("a token has at least ", kShortestToken,
                                    " characters. Start a heading with #, and keep a token on one "
                                    "line; `openssl rand -hex 32` makes one")};
    }
    if (IsHeading(line, has_random)) {
      return StrayLine{line.number,
                       "it looks like a heading or a placeholder. Start it with #, or if it is a "
                       "token, put a # comment after it"};
    }
    if (i > 0 && Continues(lines[i - 1], line)) {
      return StrayLine{line.number,
                       "it looks like the rest of the line above, wrapped. Join the two, or if "
                       "they are two tokens, put a blank line between them"};
    }
  }
  return std::nullopt;
}

}  // namespace gradcoord::credentials
