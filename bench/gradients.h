#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "gradcoord/kernels/tensor_view.h"

namespace gradcoord::bench {

// How the exponents of neighbouring elements are spread, which decides an exact sum's cost.
enum class Spread {
  kNormal,      // One normal distribution.
  kHeavyTails,  // Normal, times a log-normal scale whose deviation is a factor of 16.
  kWholeRange,  // Every finite exponent equally often: the worst case.
};

// Fills `bytes` with seeded random elements.
void FillGradients(std::span<std::byte> bytes, DType dtype, Spread spread);

// `bytes` as `count` tensors of equal length.
std::vector<TensorView> SplitIntoTensors(std::span<std::byte> bytes, DType dtype, size_t count);

}  // namespace gradcoord::bench
