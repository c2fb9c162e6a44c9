#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "gradcoord/kernels/tensor_view.h"
#include "support/rational.h"

// Test tensors, decoded without any help from the kernels.
namespace gradcoord::test {

inline constexpr std::array kDTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                    DType::kFloat64};

// Elements as bit patterns.
using Patterns = std::vector<uint64_t>;

Precision PrecisionOf(DType dtype);
uint64_t SignBit(DType dtype);
uint64_t FractionMask(DType dtype);
// The exponent field of infinity and NaN.
int TopField(DType dtype);
uint64_t Pattern(DType dtype, int exponent_field, uint64_t fraction);
double Decode(DType dtype, uint64_t pattern);

Rational SumOfSquares(DType dtype, const Patterns& elements);
double LargestMagnitude(DType dtype, const Patterns& elements);

// Memory that both the host and a back end's device can reach.
class Memory {
 public:
  virtual ~Memory() = default;
  virtual Device device() const { return {}; }
  // Aligned to 64 bytes.
  virtual std::shared_ptr<std::byte> Allocate(size_t bytes) const;
  // Waits until the host can see what the device was told to write.
  virtual void Synchronize() const {}
};

// Elements `misalignment` bytes past an aligned address, between guard bytes. The guards read as
// NaN in every type, so reading past an end shows as plainly as writing past it.
class Tensor {
 public:
  Tensor(const Memory& memory, DType dtype, const Patterns& elements, size_t misalignment = 0);

  const TensorView& view() const { return view_; }
  TensorView First(size_t count) const;
  // Also fails the test if a guard byte has changed.
  Patterns Read() const;

 private:
  const Memory* memory_;
  size_t bytes_;
  std::shared_ptr<std::byte> storage_;
  TensorView view_;
};

}  // namespace gradcoord::test
