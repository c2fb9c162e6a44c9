#include "gradients.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <random>

namespace gradcoord::bench {
namespace {

// The elements repeat after this many: a prime, so that no two blocks are alike.
constexpr size_t kDistinctElements = 1000003;

int FractionBits(DType dtype) {
  if (dtype == DType::kFloat16) return 10;
  if (dtype == DType::kBFloat16) return 7;
  return dtype == DType::kFloat32 ? 23 : 52;
}

// Rounds toward zero, and saturates.
uint64_t Encode(DType dtype, double value) {
  if (dtype == DType::kFloat64) return std::bit_cast<uint64_t>(value);
  const auto narrow = std::bit_cast<uint32_t>(static_cast<float>(value));
  if (dtype == DType::kFloat32) return narrow;
  if (dtype == DType::kBFloat16) return narrow >> 16;
  const auto rebiased = std::bit_cast<uint32_t>(static_cast<float>(std::abs(value) * 0x1p-112));
  return narrow >> 31 << 15 | std::min<uint32_t>(rebiased >> 13, 0x7bff);
}

uint64_t AnyFinite(DType dtype, std::mt19937_64& engine) {
  const uint64_t sign = uint64_t{1} << (8 * ElementBytes(dtype) - 1);
  const uint64_t infinity = sign - (uint64_t{1} << FractionBits(dtype));
  const uint64_t magnitude = engine() % infinity;
  return magnitude | (engine() & sign);
}

}  // namespace

void FillGradients(std::span<std::byte> bytes, DType dtype, Spread spread) {
  std::mt19937_64 engine(1);
  std::normal_distribution<double> normal;
  const size_t width = ElementBytes(dtype);
  const size_t period = std::min(bytes.size(), kDistinctElements * width);
  for (size_t i = 0; i < period; i += width) {
    double value = 0.01 * normal(engine);
    if (spread == Spread::kHeavyTails) value *= std::exp2(4 * normal(engine));
    const uint64_t bits =
        spread == Spread::kWholeRange ? AnyFinite(dtype, engine) : Encode(dtype, value);
    std::memcpy(&bytes[i], &bits, width);
  }
  for (size_t i = period; i < bytes.size(); i += period) {
    std::memcpy(&bytes[i], bytes.data(), std::min(period, bytes.size() - i));
  }
}

std::vector<TensorView> SplitIntoTensors(std::span<std::byte> bytes, DType dtype, size_t count) {
  const size_t length = bytes.size() / count;
  std::vector<TensorView> tensors(count);
  for (size_t i = 0; i < count; ++i) {
    tensors[i] = {&bytes[i * length], static_cast<int64_t>(length / ElementBytes(dtype)), dtype};
  }
  return tensors;
}

}  // namespace gradcoord::bench
