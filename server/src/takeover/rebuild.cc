#include "takeover/rebuild.h"

#include <algorithm>
#include <map>
#include <utility>

#include "gradcoord/proto/convert.h"

namespace gradcoord::server {
namespace {

// The rank's part of a layout. It is still pending there if the result reached only others.
const v1::Declare* PartOf(const RecalledGroup& recalled, int rank, uint64_t id) {
  const auto member = recalled.members.find(rank);
  if (member == recalled.members.end()) return nullptr;
  const auto& [answered, layouts, pending] = member->second;
  if (const auto found = layouts.find(id); found != layouts.end()) return &found->second;
  if (!pending) return nullptr;
  const auto result = recalled.results.find(pending->round().sequence());
  const bool same = result != recalled.results.end() && result->second.declared().layout() == id;
  return same ? &pending->declare() : nullptr;
}

// Declares the layout again, under its old id. Returns each member's result, or none.
std::vector<v1::Result> Redeclare(const RecalledGroup& recalled, uint64_t id, GroupContext& group) {
  const std::unique_ptr<Operation> operation = MakeDeclare(group);
  for (size_t member = 0; member < group.ranks.size(); ++member) {
    const v1::Declare* part = PartOf(recalled, group.ranks[member], id);
    if (part == nullptr) return {};
    v1::Contribution contribution;
    *contribution.mutable_declare() = *part;
    if (operation->Add(static_cast<int>(member), contribution)) return {};
  }
  group.layouts.ContinueAfter(id - 1);
  return operation->Finish().results;
}

// For a layout that cannot be declared again, because a member has gone. No step will use it, but
// all must agree that its round succeeded.
std::vector<v1::Result> Placeholders(const RecalledGroup& recalled, uint64_t id,
                                     const std::vector<int>& ranks) {
  std::vector<v1::Result> results(ranks.size());
  for (size_t member = 0; member < ranks.size(); ++member) {
    v1::Declared& declared = *results[member].mutable_declared();
    declared.set_layout(id);
    declared.set_checks_content(true);
    const v1::Declare* part = PartOf(recalled, ranks[member], id);
    if (part == nullptr) continue;
    for (const v1::Shard& shard : part->shards()) {
      if (!IsCompared(proto::Decode(shard))) continue;
      declared.add_sketch_weights(1);
      declared.add_checksum_weights(1);
    }
  }
  return results;
}

}  // namespace

RebuiltRounds Rebuild(const RecalledGroup& recalled, GroupContext& group) {
  std::vector<uint64_t> ids = recalled.layout_order;
  std::map<uint64_t, std::vector<v1::Result>> declared;  // Those that a member may still ask for.
  for (const auto& [sequence, result] : recalled.results) {
    const uint64_t id = result.declared().layout();
    if (id == 0) continue;
    declared[id] = {};
    if (std::ranges::find(ids, id) == ids.end()) ids.push_back(id);
  }
  for (const uint64_t id : ids) {
    std::vector<v1::Result> results = Redeclare(recalled, id, group);
    if (!declared.contains(id)) continue;
    declared[id] = results.empty() ? Placeholders(recalled, id, group.ranks) : std::move(results);
  }
  group.layouts.ContinueAfter(ids.empty() ? 0 : std::ranges::max(ids));

  RebuiltRounds rounds;
  for (const auto& [sequence, known] : recalled.results) {
    if (!rounds.contains(sequence - 1)) rounds.clear();
    const uint64_t id = known.declared().layout();
    rounds[sequence] = id == 0 ? std::vector{known} : declared[id];
    for (v1::Result& result : rounds[sequence]) result.set_ending(known.ending());
  }
  return rounds;
}

}  // namespace gradcoord::server
