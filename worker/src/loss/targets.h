#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gradcoord/worker/cross_entropy.h"

namespace gradcoord::worker {

// Lists the positions that have a target, ascending, or says why `targets` are wrong.
std::optional<std::string> FindTargets(const Targets& targets, int64_t classes,
                                       std::vector<int64_t>& positions);

// These say so if `name`, of `size` elements, does not have `expected`. The second accepts none.
std::optional<std::string> CheckLength(const char* name, size_t size, size_t expected);
inline std::optional<std::string> CheckOptional(const char* name, size_t size, size_t expected) {
  return size == 0 ? std::nullopt : CheckLength(name, size, expected);
}

}  // namespace gradcoord::worker
