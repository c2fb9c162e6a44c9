#include <algorithm>

#include "gradcoord/worker/agreement.h"

namespace gradcoord {
namespace {

// Adds all that is behind `records`. Returns those that no later one leads to, the last first.
std::vector<int> AddInputs(RecordSet& records, std::span<const RecordSet> behind) {
  std::vector<int> direct;
  RecordSet reached;
  for (int record = std::ssize(behind) - 1; record >= 0; --record) {
    if (!records[record] || reached[record]) continue;
    direct.push_back(record);
    reached |= behind[record];
  }
  records |= reached;
  return direct;
}

}  // namespace

absl::StatusOr<std::vector<bool>> AgreeNeeds(Group& group, std::vector<ScopeRecord> records,
                                             std::vector<RecordSet> inputs, RecordSet used,
                                             std::string_view tag, size_t most_inputs) {
  if (auto problem = CheckScope(records)) return group.Abort(*problem);
  const size_t most = most_inputs / std::max<size_t>(records.size(), 1);
  for (size_t i = 0; i < records.size(); ++i) {
    records[i].inputs = AddInputs(inputs[i], std::span(inputs).first(i));
    records[i].inputs.resize(std::min(records[i].inputs.size(), most));
  }
  AddInputs(used, inputs);
  while (true) {
    // All that is behind a record which is needed here is marked as needed too.
    for (size_t i = 0; i < records.size(); ++i) {
      records[i].needed = used[i];
      if (used[i]) records[i].inputs.clear();
    }
    absl::StatusOr<std::vector<bool>> needed = group.AgreeScope(records, tag);
    if (!needed.ok() || records.size() <= most) return needed;
    // Some rank's lists may have been cut short.
    RecordSet agreed;
    for (size_t i = 0; i < records.size(); ++i) agreed[i] = (*needed)[i];
    used = agreed;
    AddInputs(used, inputs);
    const absl::StatusOr<bool> has_more = AnyRank(group, used != agreed, tag);
    if (!has_more.ok()) return has_more.status();
    if (!*has_more) return needed;
  }
}

}  // namespace gradcoord
