#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace gradcoord {

// One differentiable collective of a forward pass, as one rank saw it.
struct ScopeRecord {
  std::string kind;   // Such as "gather" or "all_to_all".
  std::string group;  // The role of the group that ran it, such as "data": the same on every rank.
  bool needed = false;      // This rank's loss depends on it.
  std::vector<int> inputs;  // Earlier records on which its input depends, on this rank.
};

// Why one rank's records are wrong whatever the others recorded, or nothing.
std::optional<std::string> CheckScope(std::span<const ScopeRecord> records);

}  // namespace gradcoord
