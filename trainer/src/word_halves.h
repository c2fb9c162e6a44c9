#pragma once

#include <cstdint>

namespace gradcoord::trainer {

// Rounds carry doubles, and a double holds only half of a 64-bit word exactly.
inline double HighHalf(uint64_t word) { return static_cast<uint32_t>(word >> 32); }
inline double LowHalf(uint64_t word) { return static_cast<uint32_t>(word); }
inline uint64_t JoinHalves(double high, double low) {
  return static_cast<uint64_t>(high) << 32 | static_cast<uint64_t>(low);
}

}  // namespace gradcoord::trainer
