// Rebuilds a group from what its members have replayed.

#include <algorithm>
#include <utility>

#include "gradcoord/proto/convert.h"
#include "group.h"
#include "recovery.h"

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
    const v1::Declare* part = PartOf(recalled, ranks[member], id);
    if (part == nullptr) continue;
    for (const v1::Shard& shard : part->shards()) {
      if (IsCompared(proto::Decode(shard))) declared.add_sketch_weights(1);
    }
  }
  return results;
}

}  // namespace

bool Group::Restore(const RecalledGroup& recalled) {
  sequence_ = recalled.results.empty() ? 1 : recalled.results.rbegin()->first + 1;
  history_.Resume(sequence_ - 1);
  uint64_t first = sequence_;  // Of the unbroken run of results that ends with the last.
  while (recalled.results.contains(first - 1)) --first;

  std::vector<uint64_t> ids = recalled.layout_order;
  std::map<uint64_t, std::vector<v1::Result>> declared;  // Those that a member may still ask for.
  for (const auto& [sequence, result] : recalled.results) {
    const uint64_t id = result.declared().layout();
    if (id == 0) continue;
    declared[id] = {};
    if (std::find(ids.begin(), ids.end(), id) == ids.end()) ids.push_back(id);
  }
  for (const uint64_t id : ids) {
    std::vector<v1::Result> results = Redeclare(recalled, id, context_);
    if (!declared.contains(id)) continue;
    declared[id] = results.empty() ? Placeholders(recalled, id, ranks()) : std::move(results);
  }
  context_.layouts.ContinueAfter(ids.empty() ? 0 : *std::max_element(ids.begin(), ids.end()));

  for (uint64_t sequence = first; sequence < sequence_; ++sequence) {
    const v1::Result& known = recalled.results.at(sequence);
    const uint64_t id = known.declared().layout();
    std::vector<v1::Result> results = id == 0 ? std::vector{known} : declared[id];
    for (v1::Result& result : results) result.set_ending(known.ending());
    Retain(ToMessages(std::move(results), sequence));
  }

  bool consistent = true;
  for (size_t i = 0; i < members_.size(); ++i) {
    const auto found = recalled.members.find(ranks()[i]);
    const uint64_t answered = found == recalled.members.end() ? 0 : found->second.answered;
    const bool present = context_.roster[ranks()[i]].state == Peer::State::kPresent;
    const bool served = answered + 1 >= first;
    consistent = consistent && (served || !present);
    members_[i].entered = served && present ? answered : sequence_ - 1;
  }
  DropFetchedAnswers();
  return consistent;
}

}  // namespace gradcoord::server
