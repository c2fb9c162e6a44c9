#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "gradcoord/kernels/tensor_view.h"

// nvcc compiles what has this mark for the GPU, and the C++ compiler for the CPU.
#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define GRADCOORD_DEVICE __device__
#else
#define GRADCOORD_DEVICE
#endif

// The four element types, as bit patterns, for CPUs and GPUs. They have no state. On a CPU,
// conversions assume the default floating-point mode.
namespace gradcoord::kernels {

template <DType kDType, typename BitsType, typename RealType, int kFraction>
struct Format {
  using Bits = BitsType;
  using Real = RealType;  // The narrowest arithmetic type that holds an element exactly.
  static constexpr DType kType = kDType;
  static constexpr int kFractionBits = kFraction;
  static constexpr Bits kMagnitudeMask = std::numeric_limits<Bits>::max() >> 1;
  static constexpr Bits kInfinity = kMagnitudeMask >> kFraction << kFraction;
  static constexpr int kBias = kMagnitudeMask >> (kFraction + 1);

  // A finite magnitude is below 2^(this + 1), and a multiple of 2^(this - kFractionBits).
  static constexpr int Exponent(Bits magnitude) {
    return std::max(static_cast<int>(magnitude >> kFraction), 1) - kBias;
  }

  // The 16-bit types have their own.
  static GRADCOORD_DEVICE Real Decode(Bits bits) { return std::bit_cast<Real>(bits); }
  static GRADCOORD_DEVICE Bits Encode(Real value) { return std::bit_cast<Bits>(value); }

  // At any address.
  static GRADCOORD_DEVICE Bits Load(const std::byte* data, size_t index) {
    Bits bits = 0;
    std::memcpy(&bits, data + index * sizeof(Bits), sizeof(Bits));
    return bits;
  }

  // Not for GPUs: see LowByte in cuda/tiles.cuh.
  static void Store(Bits bits, std::byte* data, size_t index) {
    std::memcpy(data + index * sizeof(Bits), &bits, sizeof(Bits));
  }
};

struct Float64 : Format<DType::kFloat64, uint64_t, double, 52> {};
struct Float32 : Format<DType::kFloat32, uint32_t, float, 23> {};

// `exponent` is that of a normal float64.
GRADCOORD_DEVICE inline double PowerOfTwo(int exponent) {
  return Float64::Decode(static_cast<uint64_t>(exponent + Float64::kBias)
                         << Float64::kFractionBits);
}

// Shifts right, rounding to nearest, ties to even.
constexpr uint32_t RoundOff(uint32_t bits, int dropped) {
  return (bits + (uint32_t{1} << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

// A GPU converts the 16-bit types with one instruction, to the same bits for all but NaN.
struct BFloat16 : Format<DType::kBFloat16, uint16_t, float, 7> {
  static GRADCOORD_DEVICE Real Decode(Bits bits) { return Float32::Decode(uint32_t{bits} << 16); }

  static GRADCOORD_DEVICE Bits Encode(Real value) {
#ifdef __CUDACC__
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    return RoundOff(Float32::Encode(value), 16);
#endif
  }
};

struct Float16 : Format<DType::kFloat16, uint16_t, float, 10> {
#ifdef __CUDACC__
  static __device__ Real Decode(Bits bits) { return __half2float(__ushort_as_half(bits)); }
  static __device__ Bits Encode(Real value) { return __half_as_ushort(__float2half_rn(value)); }
#else
  static constexpr int kDropped = Float32::kFractionBits - kFractionBits;
  static constexpr uint32_t kRebias = uint32_t{Float32::kBias - kBias} << Float32::kFractionBits;

  static Real Decode(Bits bits) {
    const uint32_t magnitude = bits & kMagnitudeMask;
    uint32_t wide = (magnitude << kDropped) + kRebias;
    if (magnitude >= kInfinity) wide |= Float32::kInfinity;
    if (magnitude >> kFractionBits == 0) wide = Float32::Encode(magnitude * 0x1p-24F);
    return Float32::Decode(wide | uint32_t{bits} >> 15 << 31);
  }

  static Bits Encode(Real value) {
    const uint32_t wide = Float32::Encode(value);
    const uint32_t sign = wide >> 31 << 15;
    const uint32_t magnitude = wide & Float32::kMagnitudeMask;
    if (magnitude > Float32::kInfinity) return sign | (magnitude >> kDropped & kMagnitudeMask);
    if (magnitude < Float32::Encode(0x1p-14F)) {
      // Floats near one half are 2^-24 apart, as subnormal results are.
      return sign | (Float32::Encode(Float32::Decode(magnitude) + 0.5F) - Float32::Encode(0.5F));
    }
    return sign | std::min<uint32_t>(RoundOff(magnitude - kRebias, kDropped), kInfinity);
  }
#endif
};

// Returns visit(F{}) for the format F of `dtype`.
template <typename Visit>
auto WithFormat(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat16) return visit(Float16{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat32) return visit(Float32{});
  return visit(Float64{});
}

// Returns visit(Source{}, Target{}). A 16-bit target is only ever written in place.
template <typename Visit>
auto WithFormats(DType source, DType target, const Visit& visit) {
  if (target == DType::kFloat16) return visit(Float16{}, Float16{});
  if (target == DType::kBFloat16) return visit(BFloat16{}, BFloat16{});
  return WithFormat(source, [&](auto from) {
    return target == DType::kFloat32 ? visit(from, Float32{}) : visit(from, Float64{});
  });
}

}  // namespace gradcoord::kernels
