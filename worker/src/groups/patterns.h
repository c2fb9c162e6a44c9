#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace gradcoord::worker {

// For each name, the indices of the shell-style patterns that match the whole of it, ascending. A
// pattern is tried only on the names that begin as it does, and hold its longest plain run.
std::vector<std::vector<uint32_t>> MatchPatterns(std::span<const std::string> patterns,
                                                 std::span<const std::string> names);

}  // namespace gradcoord::worker
