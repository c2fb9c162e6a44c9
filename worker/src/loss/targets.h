#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "gradcoord/worker/cross_entropy.h"

namespace gradcoord::worker {

inline double SampleWeight(const Targets& targets, int64_t at) {
  return targets.sample_weights.empty() ? 1 : targets.sample_weights[at];
}

// Lists the positions that have a target, ascending, or says why `targets` are wrong. A label whose
// sample weight is 0 may be out of range.
std::optional<std::string> FindTargets(const Targets& targets, int64_t classes,
                                       std::vector<int64_t>& positions);

struct Length {
  const char* name;
  size_t size;
  size_t expected;
  bool optional = true;  // Whether it may be empty instead.
};

// Says which of the arrays is the first with the wrong number of elements.
std::optional<std::string> CheckLengths(std::initializer_list<Length> arrays);

}  // namespace gradcoord::worker
