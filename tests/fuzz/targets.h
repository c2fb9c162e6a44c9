#pragma once

#include <cstdint>
#include <random>
#include <set>
#include <span>
#include <string>
#include <vector>

// Each target takes any bytes, and aborts if an invariant breaks.
namespace gradcoord::fuzz {

// The outcomes that an input led to, so that a test can tell that the seeds go deep.
using Reached = std::set<std::string>;

// Exact sums as they come off the wire, added up and rounded, against GMP.
void FuzzExactSum(std::span<const uint8_t> bytes, Reached& reached);

// Messages, closed streams, passing time, the store's answers and takeovers, into one coordinator.
void FuzzCoordinator(std::span<const uint8_t> bytes, Reached& reached);

// The targets read their input as choices among well-formed things, so noise makes good seeds.
inline std::vector<std::vector<uint8_t>> Seeds() {
  std::mt19937 engine(1);
  std::vector<std::vector<uint8_t>> seeds(1000);
  for (size_t i = 0; i < seeds.size(); ++i) {
    while (seeds[i].size() < 16 + i) seeds[i].push_back(static_cast<uint8_t>(engine()));
  }
  return seeds;
}

}  // namespace gradcoord::fuzz
