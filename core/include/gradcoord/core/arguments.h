#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Rules about jobs, groups, keys and scopes that a worker checks early, and the coordinator again.
// Each says why its arguments are wrong, or nothing.
namespace gradcoord {

std::optional<std::string> CheckMember(std::string_view job, int rank, int world_size);

// The same for an elastic job.
std::optional<std::string> CheckPool(std::string_view job, int min_workers, int max_workers,
                                     int multiple_of);

// `ranks` must be ascending, inside the job, and include `caller`.
std::optional<std::string> CheckGroup(std::string_view name, std::span<const int> ranks, int caller,
                                      int world_size);

std::optional<std::string> CheckKey(std::string_view key, std::string_view value);

// The tag and the number of values of a scalar round.
std::optional<std::string> CheckScalars(std::string_view tag, size_t values);

// One differentiable collective of a forward pass, as one rank saw it.
struct ScopeRecord {
  std::string kind;   // Such as "gather" or "all_to_all".
  std::string group;  // The role of the group that ran it, such as "data": the same on every rank.
  bool needed = false;      // This rank's loss depends on it.
  std::vector<int> inputs;  // Earlier records on which its input depends, on this rank.
};

// Why one rank's records are wrong whatever the others recorded, or nothing.
std::optional<std::string> CheckScope(std::span<const ScopeRecord> records);

// Why `token` cannot travel in a request's header, or nothing. Empty means no token. It never
// quotes one.
std::optional<std::string> CheckToken(std::string_view token);

}  // namespace gradcoord
