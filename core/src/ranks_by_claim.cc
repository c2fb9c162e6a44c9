#include "gradcoord/core/ranks_by_claim.h"

#include <algorithm>
#include <utility>

namespace gradcoord {

std::vector<RanksByClaim::Entry> RanksByClaim::Sorted() const {
  std::vector<Entry> sorted;
  sorted.reserve(ranks_.size());
  for (const auto& [claim, ranks] : ranks_) sorted.push_back({claim, Ascending(ranks)});
  std::sort(sorted.begin(), sorted.end(), [](const Entry& a, const Entry& b) {
    return std::pair(a.ranks.size(), a.ranks[0]) < std::pair(b.ranks.size(), b.ranks[0]);
  });
  return sorted;
}

std::vector<int> RanksByClaim::AtFault(const std::vector<Entry>& sorted) {
  const size_t count = sorted.size();
  const bool tie = count > 1 && sorted[count - 2].ranks.size() == sorted[count - 1].ranks.size();
  std::vector<int> ranks;
  for (size_t i = 0; i < (tie ? count : count - 1); ++i) {
    ranks.insert(ranks.end(), sorted[i].ranks.begin(), sorted[i].ranks.end());
  }
  return Ascending(std::move(ranks));
}

std::vector<int> Ascending(std::vector<int> ranks) {
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

}  // namespace gradcoord
