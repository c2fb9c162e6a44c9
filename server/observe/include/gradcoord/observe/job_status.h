#pragma once

#include <google/protobuf/descriptor.h>

#include <algorithm>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "gradcoord/v1/status.pb.h"

// What the page, the metrics and `gradcoord status` all work out from a job's status. Any thread
// may call these. What they return points into their argument.
namespace gradcoord::observe {

// "running", from STATE_RUNNING. A newer coordinator may send a value that has no name here.
template <typename Enum>
std::string WordOf(Enum value) {
  const auto* type = google::protobuf::GetEnumDescriptor<Enum>();
  const auto* known = type->FindValueByNumber(value);
  if (known == nullptr || value == 0) return "unknown";
  const size_t prefix = type->value(0)->name().rfind("UNSPECIFIED");
  return absl::AsciiStrToLower(known->name().substr(prefix));
}

inline std::span<const int> Span(const google::protobuf::RepeatedField<int32_t>& ranks) {
  return {ranks.data(), static_cast<size_t>(ranks.size())};
}

// Those that hold the job up. Before that is known, those that some open round lacks.
inline std::set<int> AwaitedRanks(const v1::JobStatus& job) {
  std::set<int> awaited(job.hold_up().behind().begin(), job.hold_up().behind().end());
  if (!awaited.empty() && job.hold_up().is_hang()) return awaited;
  for (const v1::GroupStatus& group : job.groups()) {
    const auto& missing = group.open_round().missing_ranks();
    awaited.insert(missing.begin(), missing.end());
  }
  return awaited;
}

// The round that has been open for longest, or null.
inline const v1::GroupStatus::OpenRound* OldestRound(const v1::JobStatus& job) {
  const v1::GroupStatus::OpenRound* oldest = nullptr;
  for (const v1::GroupStatus& group : job.groups()) {
    if (!group.has_open_round()) continue;
    const v1::GroupStatus::OpenRound& round = group.open_round();
    if (oldest == nullptr || round.age_ms() > oldest->age_ms()) oldest = &round;
  }
  return oldest;
}

// Failed groups come first, and then those that have waited the most whole `unit_ms`.
inline std::vector<const v1::GroupStatus*> GroupsByUrgency(const v1::JobStatus& job, int unit_ms) {
  std::vector<const v1::GroupStatus*> groups;
  for (const v1::GroupStatus& group : job.groups()) groups.push_back(&group);
  std::ranges::stable_sort(groups, {}, [unit_ms](const v1::GroupStatus* group) {
    return std::pair(!group->has_failure(), -group->open_round().age_ms() / unit_ms);
  });
  return groups;
}

}  // namespace gradcoord::observe
