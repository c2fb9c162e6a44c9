#include "rounds/waits.h"

#include <algorithm>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

constexpr size_t kToldLinks = 4;

// The blocked group, other than `from`, in which `rank` waits; or null.
const Group* WaitsIn(int rank, const Group& from, const Roster& roster) {
  const Peer& peer = roster[rank];
  const bool elsewhere = peer.waiting && peer.last_group != &from && peer.last_group->blocked();
  return elsewhere ? peer.last_group : nullptr;
}

// A group on the search's path. The last of `missing` is the rank being followed.
struct Link {
  const Group* group;
  std::vector<int> missing;
};

Error TellCycle(std::span<const Link> cycle, const Roster& roster) {
  std::string message = "ranks are deadlocked: " + roster.Name(cycle.back().missing.back());
  std::vector<int> ranks;
  for (size_t i = 0; i < cycle.size(); ++i) {
    const int awaited = cycle[i].missing.back();
    ranks.push_back(awaited);
    if (i >= kToldLinks) continue;
    message += (i == 0 ? " waits in " : ", which waits in ") + cycle[i].group->NameOpenRound() +
               " for " +
               (i + 1 < cycle.size() ? roster.Name(awaited) : "rank " + std::to_string(awaited));
  }
  if (cycle.size() > kToldLinks) {
    message += ", and so on, in a cycle of " + std::to_string(cycle.size()) + " ranks";
  }
  return {ErrorKind::kOrder,
          message + ". Ranks that share several groups must use them in the same order.",
          Ascending(std::move(ranks))};
}

}  // namespace

std::optional<Error> FindDeadlock(std::span<Group* const> blocked, const Roster& roster) {
  if (blocked.size() < 2) return std::nullopt;
  std::unordered_map<const Group*, bool> on_path;  // Every group seen so far.
  std::vector<Link> path;
  for (const Group* start : blocked) {
    if (on_path.emplace(start, true).second) {
      path.push_back({start, start->members().MissingRanks()});
    }
    while (!path.empty()) {
      Link& link = path.back();
      if (link.missing.empty()) {
        on_path[link.group] = false;
        path.pop_back();
        continue;
      }
      const Group* next = WaitsIn(link.missing.back(), *link.group, roster);
      if (next != nullptr && on_path.emplace(next, true).second) {
        path.push_back({next, next->members().MissingRanks()});
      } else if (next != nullptr && on_path[next]) {
        return TellCycle({std::ranges::find(path, next, &Link::group), path.end()}, roster);
      } else {
        link.missing.pop_back();
      }
    }
  }
  return std::nullopt;
}

Error ExplainLeftEarly(const Group& group, const Roster& roster) {
  std::vector<int> left = group.members().GoneRanks();
  std::string message = roster.Name(left) + " left while " +
                        FormatRanks(group.members().WaitingRanks()) + " still had " +
                        group.NameOpenRound() + " to do. " + roster.LastSeen(left[0]) +
                        " Every rank must make the same number of calls; look for a loop that "
                        "ends sooner there, or for an error in its own log." +
                        roster.EarlierFailure(left[0]);
  return {ErrorKind::kOrder, std::move(message), std::move(left)};
}

}  // namespace gradcoord::server
