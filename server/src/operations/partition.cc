#include "operations/partition.h"

#include <utility>

#include "gradcoord/core/ranks_by_claim.h"

namespace gradcoord::server {

std::vector<int> RanksOf(std::span<const Holder> holders, std::span<const int> group_ranks) {
  std::vector<int> ranks;
  ranks.reserve(holders.size());
  for (const Holder& holder : holders) ranks.push_back(group_ranks[holder.member]);
  return Ascending(std::move(ranks));
}

}  // namespace gradcoord::server
