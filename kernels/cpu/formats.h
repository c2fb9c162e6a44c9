#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "gradcoord/kernels/tensor_view.h"

// The four element types, as bit patterns. Conversions assume the default floating-point mode.
namespace gradcoord::kernels::cpu {

template <typename BitsType, int kFraction>
struct Format {
  using Bits = BitsType;
  static constexpr int kFractionBits = kFraction;
  static constexpr Bits kMagnitudeMask = std::numeric_limits<Bits>::max() >> 1;
  static constexpr Bits kInfinity = kMagnitudeMask >> kFraction << kFraction;
  static constexpr int kBias = kMagnitudeMask >> (kFraction + 1);

  // A finite magnitude is below 2^(this + 1), and a multiple of 2^(this - kFractionBits).
  static constexpr int Exponent(Bits magnitude) {
    return std::max(static_cast<int>(magnitude >> kFraction), 1) - kBias;
  }

  static Bits Load(const std::byte* data, size_t index) {
    Bits bits = 0;
    std::memcpy(&bits, data + index * sizeof(Bits), sizeof(Bits));
    return bits;
  }

  static void Store(Bits bits, std::byte* data, size_t index) {
    std::memcpy(data + index * sizeof(Bits), &bits, sizeof(Bits));
  }
};

struct Float64 : Format<uint64_t, 52> {
  static double Decode(Bits bits) { return std::bit_cast<double>(bits); }
  static Bits Encode(double value) { return std::bit_cast<Bits>(value); }
};

struct Float32 : Format<uint32_t, 23> {
  static double Decode(Bits bits) { return std::bit_cast<float>(bits); }
  static Bits Encode(double value) { return std::bit_cast<Bits>(static_cast<float>(value)); }
};

// `exponent` is that of a normal float64.
constexpr double PowerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + Float64::kBias)
                               << Float64::kFractionBits);
}

// Shifts right, rounding to nearest, ties to even.
constexpr uint32_t RoundOff(uint32_t bits, int dropped) {
  return (bits + (uint32_t{1} << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

// The 16-bit types are encoded by way of float32, as the vector instructions do it.
struct BFloat16 : Format<uint16_t, 7> {
  static double Decode(Bits bits) { return Float32::Decode(uint32_t{bits} << 16); }
  static Bits Encode(double value) { return RoundOff(Float32::Encode(value), 16); }
};

struct Float16 : Format<uint16_t, 10> {
  static constexpr int kDropped = Float32::kFractionBits - kFractionBits;
  static constexpr uint32_t kRebias = uint32_t{Float32::kBias - kBias} << Float32::kFractionBits;

  static double Decode(Bits bits) {
    const uint32_t magnitude = bits & kMagnitudeMask;
    uint32_t wide = (magnitude << kDropped) + kRebias;
    if (magnitude >= kInfinity) wide |= Float32::kInfinity;
    if (magnitude >> kFractionBits == 0) wide = Float32::Encode(magnitude * 0x1p-24);
    return Float32::Decode(wide | uint32_t{bits} >> 15 << 31);
  }

  static Bits Encode(double value) {
    const uint32_t wide = Float32::Encode(value);
    const uint32_t sign = wide >> 31 << 15;
    const uint32_t magnitude = wide & Float32::kMagnitudeMask;
    if (magnitude > Float32::kInfinity) return sign | (magnitude >> kDropped & kMagnitudeMask);
    if (magnitude < std::bit_cast<uint32_t>(0x1p-14F)) {
      // Floats near one half are 2^-24 apart, as subnormal results are.
      const float anchored = std::bit_cast<float>(magnitude) + 0.5F;
      return sign | (std::bit_cast<uint32_t>(anchored) - std::bit_cast<uint32_t>(0.5F));
    }
    return sign | std::min<uint32_t>(RoundOff(magnitude - kRebias, kDropped), kInfinity);
  }
};

// Returns visit(F{}) for the format F of `dtype`.
template <typename Visit>
auto WithFormat(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat16) return visit(Float16{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat32) return visit(Float32{});
  return visit(Float64{});
}

}  // namespace gradcoord::kernels::cpu
