#pragma once

#include <cmath>
#include <type_traits>

#include "gradcoord/core/factor.h"
#include "src/formats.h"

// What the write pass and the add pass make of one element, on CPUs and GPUs. This defines their
// bits, which the CPU's vector code reproduces.
namespace gradcoord::kernels {

// value * mantissa * 2^exponent, where only the result can overflow or underflow.
GRADCOORD_DEVICE inline double ScaleApart(double value, double mantissa, int exponent) {
  constexpr int kFar = 1100;  // Past either end of float64.
  int own = 0;
  const double product = std::frexp(value, &own) * mantissa;
  const int sum = own + exponent;
  const int shift = sum < -kFar ? -kFar : sum > kFar ? kFar : sum;
  return product * PowerOfTwo(shift / 2) * PowerOfTwo(shift - shift / 2);
}

// Multiplies by a factor. Products are formed in float32 for a 16-bit target, else in float64.
template <typename Source, typename Target>
class Scaler {
 public:
  using Product = std::conditional_t<sizeof(typename Target::Bits) == 2, Float32, Float64>;
  using Real = typename Product::Real;

  GRADCOORD_DEVICE explicit Scaler(Factor factor)
      : mantissa_(static_cast<Real>(factor.mantissa)), exponent_(factor.exponent) {
    // The top exponent is left out because a mantissa can round up to 2.
    const bool fits = factor.exponent > -Product::kBias && factor.exponent < Product::kBias;
    multiplier_ = static_cast<Real>(mantissa_ * PowerOfTwo(fits ? factor.exponent : 0));
    fits_ = fits;
  }

  // Whether the factor is one normal number of the products' type, and that number.
  GRADCOORD_DEVICE bool fits() const { return fits_; }
  Real multiplier() const { return multiplier_; }

  // For a factor that fits.
  GRADCOORD_DEVICE auto Multiply(typename Source::Bits source) const {
    return Target::Encode(static_cast<Result>(Source::Decode(source) * multiplier_));
  }

  GRADCOORD_DEVICE auto Scale(typename Source::Bits source) const {
    if (fits_) return Multiply(source);
    return Target::Encode(
        static_cast<Result>(ScaleApart(Source::Decode(source), mantissa_, exponent_)));
  }

 private:
  using Result = typename Target::Real;

  double mantissa_;
  int exponent_;
  bool fits_;
  Real multiplier_;
};

// source + held, or the source alone. Two float32 values have the same sum whether or not it passes
// through float64.
template <typename Source, typename Target>
GRADCOORD_DEVICE auto AddElement(typename Source::Bits source, typename Target::Bits held,
                                 bool adds) {
  const auto value = Source::Decode(source);
  return Target::Encode(
      static_cast<typename Target::Real>(adds ? value + Target::Decode(held) : value));
}

}  // namespace gradcoord::kernels
