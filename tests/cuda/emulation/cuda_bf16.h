#pragma once

// Stands in for the CUDA header of this name.

#include <cstdint>

#include "cpu/formats.h"

enum class EmulatedBFloat16 : uint16_t {};

inline uint16_t __bfloat16_as_ushort(EmulatedBFloat16 value) {
  return static_cast<uint16_t>(value);
}
inline EmulatedBFloat16 __float2bfloat16_rn(float value) {
  return EmulatedBFloat16{gradcoord::kernels::cpu::BFloat16::Encode(value)};
}
