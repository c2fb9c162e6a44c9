#pragma once

// Stands in for the CUDA header of this name.

#include <cstdint>

#include "cpu/formats.h"

enum class EmulatedHalf : uint16_t {};

inline EmulatedHalf __ushort_as_half(uint16_t bits) { return EmulatedHalf{bits}; }
inline uint16_t __half_as_ushort(EmulatedHalf value) { return static_cast<uint16_t>(value); }
inline float __half2float(EmulatedHalf value) {
  return static_cast<float>(gradcoord::kernels::cpu::Float16::Decode(__half_as_ushort(value)));
}
inline EmulatedHalf __float2half_rn(float value) {
  return EmulatedHalf{gradcoord::kernels::cpu::Float16::Encode(value)};
}
