#include "kernels/tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <new>

namespace gradcoord::test {
namespace {

static_assert(std::endian::native == std::endian::little, "patterns are copied by their low bytes");

constexpr size_t kGuardBytes = 256;
constexpr std::byte kGuard{0xff};
constexpr std::align_val_t kAlignment{64};

}  // namespace

Precision PrecisionOf(DType dtype) {
  if (dtype == DType::kFloat16) return {10, 15};
  if (dtype == DType::kBFloat16) return {7, 127};
  if (dtype == DType::kFloat32) return {23, 127};
  return {52, 1023};
}

uint64_t SignBit(DType dtype) { return uint64_t{1} << (8 * ElementBytes(dtype) - 1); }

uint64_t FractionMask(DType dtype) { return (uint64_t{1} << PrecisionOf(dtype).fraction_bits) - 1; }

int TopField(DType dtype) { return 2 * PrecisionOf(dtype).max_exponent + 1; }

uint64_t Pattern(DType dtype, int exponent_field, uint64_t fraction) {
  return static_cast<uint64_t>(exponent_field) << PrecisionOf(dtype).fraction_bits |
         (fraction & FractionMask(dtype));
}

double Decode(DType dtype, uint64_t pattern) {
  const auto [fraction_bits, bias] = PrecisionOf(dtype);
  const int field = static_cast<int>(pattern >> fraction_bits) & TopField(dtype);
  const uint64_t fraction = pattern & FractionMask(dtype);
  const double sign = (pattern & SignBit(dtype)) != 0 ? -1 : 1;
  if (field == TopField(dtype)) {
    return fraction == 0 ? sign * std::numeric_limits<double>::infinity() : std::nan("");
  }
  const uint64_t significand = fraction + (field == 0 ? 0 : uint64_t{1} << fraction_bits);
  return sign *
         std::ldexp(static_cast<double>(significand), std::max(field, 1) - bias - fraction_bits);
}

Rational SumOfSquares(DType dtype, const Patterns& elements) {
  std::map<int, mpz_class> by_exponent;  // Far quicker than a rational for each element.
  mpz_class significand;
  for (const uint64_t element : elements) {
    int exponent = 0;
    significand = std::frexp(Decode(dtype, element), &exponent) * 0x1p53;
    mpz_addmul(by_exponent[exponent].get_mpz_t(), significand.get_mpz_t(), significand.get_mpz_t());
  }
  Rational total;
  for (const auto& [exponent, sum] : by_exponent) total += Scaled(sum, 2 * (exponent - 53));
  return total;
}

double LargestMagnitude(DType dtype, const Patterns& elements) {
  double largest = 0;
  for (const uint64_t element : elements) {
    largest = std::max(largest, std::abs(Decode(dtype, element)));
  }
  return largest;
}

std::shared_ptr<std::byte> Memory::Allocate(size_t bytes) const {
  return {static_cast<std::byte*>(operator new(bytes, kAlignment)),
          [](std::byte* data) { operator delete(data, kAlignment); }};
}

Tensor::Tensor(const Memory& memory, DType dtype, const Patterns& elements, size_t misalignment)
    : memory_(&memory),
      bytes_(2 * kGuardBytes + misalignment + elements.size() * ElementBytes(dtype)),
      storage_(memory.Allocate(bytes_)) {
  std::fill_n(storage_.get(), bytes_, kGuard);
  std::byte* data = storage_.get() + kGuardBytes + misalignment;
  view_ = {data, static_cast<int64_t>(elements.size()), dtype, memory.device()};
  const size_t width = ElementBytes(dtype);
  for (size_t i = 0; i < elements.size(); ++i) std::memcpy(data + i * width, &elements[i], width);
}

TensorView Tensor::First(size_t count) const {
  TensorView first = view_;
  first.size = static_cast<int64_t>(count);
  return first;
}

Patterns Tensor::Read() const {
  memory_->Synchronize();
  auto* data = static_cast<std::byte*>(view_.data);
  const auto guards = std::count(storage_.get(), data, kGuard) +
                      std::count(data + view_.bytes(), storage_.get() + bytes_, kGuard);
  EXPECT_EQ(static_cast<size_t>(guards), bytes_ - view_.bytes()) << "a guard byte was written";
  Patterns elements(view_.size);
  const size_t width = ElementBytes(view_.dtype);
  for (size_t i = 0; i < elements.size(); ++i) std::memcpy(&elements[i], data + i * width, width);
  return elements;
}

}  // namespace gradcoord::test
