#include "groups/patterns.h"

#include <fnmatch.h>

#include <algorithm>
#include <numeric>
#include <string_view>

#include "absl/strings/str_split.h"

namespace gradcoord::worker {
namespace {

std::string LongestRun(const std::string& pattern) {
  const std::vector<std::string> runs =
      absl::StrSplit(pattern.substr(0, pattern.find('[')), absl::ByAnyChar("*?"));
  return *std::ranges::max_element(runs, {}, &std::string::size);
}

}  // namespace

std::vector<std::vector<uint32_t>> MatchPatterns(std::span<const std::string> patterns,
                                                 std::span<const std::string> names) {
  std::vector<size_t> sorted(names.size());
  std::iota(sorted.begin(), sorted.end(), 0);
  const auto name_at = [&](size_t index) { return std::string_view{names[index]}; };
  std::ranges::sort(sorted, {}, name_at);

  std::vector<std::vector<uint32_t>> matches(names.size());
  for (uint32_t index = 0; index < patterns.size(); ++index) {
    const std::string& pattern = patterns[index];
    const auto start = std::string_view{pattern}.substr(0, pattern.find_first_of("*?["));
    const std::string run = LongestRun(pattern);
    for (auto at = std::ranges::lower_bound(sorted, start, {}, name_at);
         at != sorted.end() && names[*at].starts_with(start); ++at) {
      const std::string& name = names[*at];
      if (start == pattern && name != pattern) break;
      if (name.find(run) == std::string::npos) continue;
      // A name that holds brackets must match itself too.
      if (name == pattern || fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0) {
        matches[*at].push_back(index);
      }
    }
  }
  return matches;
}

}  // namespace gradcoord::worker
