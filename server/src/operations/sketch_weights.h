#pragma once

#include <cstdint>
#include <vector>

#include "gradcoord/v1/round.pb.h"
#include "operations/layouts.h"

namespace gradcoord::server {

// For each member, two weights for each of its compared shards. Over all members, the weighted sums
// of squares total zero modulo the sketch's prime, and the weighted checksums modulo 2^64, when all
// copies are equal. Otherwise they hardly ever do.
std::vector<v1::Declared> SketchWeights(const Layout& layout, uint64_t epoch);

}  // namespace gradcoord::server
