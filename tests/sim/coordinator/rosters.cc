#include "rosters.h"

namespace gradcoord::sim {

const Roster& Rosters::Announce(const std::string& job, uint64_t incarnation,
                                const v1::Joined& joined, uint64_t term) {
  const auto violate = [&](const std::string& what) {
    schedule_.Violate(job + " announced " + what + ": " + joined.ShortDebugString());
  };
  v1::Joined shared = joined;
  shared.clear_rank();
  shared.clear_ranks_on_host();
  shared.clear_ranks_on_machine();
  const std::optional<int> memory =
      store_ == nullptr ? static_cast<int>(term) : store_->Find(job, joined, incarnation);
  if (!memory) violate("an epoch that is not stored");
  const auto [entry, added] =
      rosters_.try_emplace({job, joined.run(), joined.epoch(), memory.value_or(0)});
  Roster& roster = entry->second;
  if (added) roster = {++formations_[job], schedule_.now(), shared};
  if (shared.SerializeAsString() != roster.joined.SerializeAsString()) {
    violate("an epoch that was " + roster.joined.ShortDebugString());
  }
  roster.members.emplace(joined.rank(), incarnation);
  for (const auto& [rank, holder] : roster.members) {
    if ((rank == joined.rank()) != (holder == incarnation)) violate("a second roster");
  }
  return roster;
}

}  // namespace gradcoord::sim
