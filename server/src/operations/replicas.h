#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "gradcoord/core/error.h"
#include "gradcoord/core/wide_float.h"
#include "operations/operation.h"

// Telling whether the copies of a layout's partitions are equal.
namespace gradcoord::server {

// For each member, a weight for each of its compared shards. Weighted sums of squares cancel,
// modulo the sketch's prime, when all copies are equal, and otherwise with a chance of 2^-64.
std::vector<std::vector<uint64_t>> SketchWeights(const Layout& layout, uint64_t epoch);

// The copies whose norms differ by more than `tolerance`, or nothing. squares[member][slot] is a
// shard's sum of squares, and `global_squares` that of the whole gradient.
std::optional<Error> CompareCopies(const Layout& layout,
                                   std::span<const std::vector<WideFloat>> squares,
                                   WideFloat global_squares, double tolerance,
                                   const GroupContext& group);

}  // namespace gradcoord::server
