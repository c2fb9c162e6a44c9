#pragma once

#include <cstddef>

// Limits that workers and the coordinator share. See also docs/reference/limits.md.
namespace gradcoord::limits {

inline constexpr int kWorldSize = 65536;
inline constexpr size_t kNameBytes = 256;  // Jobs, groups, tags, hosts and keys.
inline constexpr size_t kPartitionNameBytes = 1024;
inline constexpr size_t kTokenBytes = 4096;
inline constexpr size_t kDimensions = 16;
inline constexpr size_t kShardsPerRank = 32768;
inline constexpr size_t kReplicaCounts = 64;  // Distinct values of `replicas` in one layout.
inline constexpr size_t kLossTerms = 64;
inline constexpr size_t kNormGroups = 32768;  // In one step, over all ranks.
inline constexpr size_t kGroupLimits = 4096;
inline constexpr size_t kPatterns = 65536;  // Of a step's norms and limits together.
inline constexpr int kSpikeWindow = 1024;
inline constexpr size_t kValuesPerRank = 4096;
inline constexpr size_t kGatheredValues = size_t{1} << 20;
inline constexpr size_t kScopeRecords = 4096;
inline constexpr size_t kKeyValueBytes = size_t{1} << 20;
inline constexpr size_t kRequestBytes = size_t{4} << 20;
inline constexpr size_t kReplayPartBytes = size_t{1} << 20;
inline constexpr size_t kLayouts = 256;        // That a group keeps.
inline constexpr size_t kRetainedRounds = 64;  // That may fail before a slow member has entered.
inline constexpr size_t kStackBytes = 4096;
inline constexpr size_t kProgressBytes = 16384;
inline constexpr size_t kAddresses = 16;
inline constexpr size_t kReplyBytes = size_t{64} << 20;
inline constexpr size_t kReasonBytes = 600;  // One rank's own words inside an error.
inline constexpr size_t kErrorBytes = 1600;  // Twenty lines of 80 columns.

}  // namespace gradcoord::limits
