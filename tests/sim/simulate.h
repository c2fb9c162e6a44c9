#pragma once

#include <cstdint>
#include <ostream>
#include <string>

#include "schedule.h"

namespace gradcoord::sim {

// Runs the schedule that `seed` stands for. Returns the first rule that was broken, or "".
std::string Simulate(uint64_t seed, Tally& tally, std::ostream* trace = nullptr);

}  // namespace gradcoord::sim
