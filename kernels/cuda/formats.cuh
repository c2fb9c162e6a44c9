#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "gradcoord/kernels/tensor_view.h"

// The four element types. `Real` is the narrowest arithmetic type that holds one exactly.
namespace gradcoord::kernels::cuda {

struct Float64 {
  using Bits = uint64_t;
  using Real = double;
  static constexpr DType kType = DType::kFloat64;
  static constexpr int kFractionBits = 52;
  static constexpr int kBias = 1023;
  static constexpr Bits kInfinity = Bits{0x7ff} << kFractionBits;
  static __device__ Real Decode(Bits bits) {
    return __longlong_as_double(static_cast<int64_t>(bits));
  }
  static __device__ Bits Encode(Real value) { return __double_as_longlong(value); }
};

struct Float32 {
  using Bits = uint32_t;
  using Real = float;
  static constexpr DType kType = DType::kFloat32;
  static constexpr int kFractionBits = 23;
  static constexpr int kBias = 127;
  static constexpr Bits kInfinity = Bits{0xff} << kFractionBits;
  static __device__ Real Decode(Bits bits) { return __uint_as_float(bits); }
  static __device__ Bits Encode(Real value) { return __float_as_uint(value); }
};

struct BFloat16 {
  using Bits = uint16_t;
  using Real = float;
  static constexpr DType kType = DType::kBFloat16;
  static __device__ Real Decode(Bits bits) { return __uint_as_float(uint32_t{bits} << 16); }
  static __device__ Bits Encode(Real value) {
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
};

struct Float16 {
  using Bits = uint16_t;
  using Real = float;
  static constexpr DType kType = DType::kFloat16;
  static __device__ Real Decode(Bits bits) { return __half2float(__ushort_as_half(bits)); }
  static __device__ Bits Encode(Real value) { return __half_as_ushort(__float2half_rn(value)); }
};

// `exponent` is that of a normal float64.
__device__ inline double PowerOfTwo(int exponent) {
  return Float64::Decode(static_cast<uint64_t>(exponent + Float64::kBias)
                         << Float64::kFractionBits);
}

// Returns visit(F{}) for the format F of `dtype`.
template <typename Visit>
auto WithFormat(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat16) return visit(Float16{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat32) return visit(Float32{});
  return visit(Float64{});
}

}  // namespace gradcoord::kernels::cuda
