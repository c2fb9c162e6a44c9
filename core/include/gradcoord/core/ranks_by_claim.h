#pragma once

#include <map>
#include <string>
#include <vector>

namespace gradcoord {

// Ranks sorted by what they said, when they should all have said the same. It is a value, made to
// word one error.
class RanksByClaim {
 public:
  struct Entry {
    std::string claim;
    std::vector<int> ranks;  // Ascending.
  };

  void Add(const std::string& claim, int rank) { ranks_[claim].push_back(rank); }

  // Smallest first, so that a message leads with the odd ones.
  std::vector<Entry> Sorted() const;

  // All but the largest entry; on a tie for the largest, everyone. Ascending.
  static std::vector<int> AtFault(const std::vector<Entry>& sorted);

  // Joins one phrase for each of the smallest few entries, and one for the largest.
  template <typename Phrase>
  static std::string Tell(const std::vector<Entry>& sorted, const Phrase& phrase) {
    constexpr size_t kTold = 2;
    std::string text;
    size_t untold = 0;
    for (size_t i = 0; i + 1 < sorted.size(); ++i) {
      if (i < kTold) {
        text += phrase(sorted[i]) + ", ";
      } else {
        untold += sorted[i].ranks.size();
      }
    }
    if (untold > 0) text += std::to_string(untold) + " more differ in other ways, ";
    return text + "but " + phrase(sorted.back());
  }

 private:
  std::map<std::string, std::vector<int>> ranks_;
};

// Sorts, and drops repeats.
std::vector<int> Ascending(std::vector<int> ranks);

}  // namespace gradcoord
