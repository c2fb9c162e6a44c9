#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "gradcoord/core/wide_float.h"

// Sums, quotients and extremes that do not depend on the order of their terms. The types are
// values.
namespace gradcoord {

// A signed fixed-point integer that holds any sum of float64 values, or of their squares, without
// rounding. Adding is integer addition, so order never matters. It does not allocate, and every
// operation but copying costs only as much as the span of exponents that it has seen.
class ExactSum {
 public:
  static constexpr int kLowestExponent = -2176;   // The weight of limb 0's lowest bit.
  static constexpr int kHighestExponent = 2048;   // The largest that AddScaled takes.
  static constexpr int kInputLimbs = 69;          // AddLimbs takes limbs below this index.
  static constexpr int kLimbs = kInputLimbs + 1;  // One more holds the carries.

  // The value as a sign and 64-bit limbs, least significant first, with no zero limb at an end.
  class Digits {
   public:
    bool negative() const { return negative_; }
    int first_limb() const { return first_; }
    std::span<const uint64_t> limbs() const { return {limbs_.data() + first_, count_}; }

   private:
    friend class ExactSum;
    bool negative_ = false;
    int first_ = 0;
    size_t count_ = 0;
    std::array<uint64_t, kLimbs> limbs_{};
  };

  // `value` is finite.
  void Add(double value);
  void AddSquare(double value);

  // Adds integer * 2^exponent, for an exponent from kLowestExponent to kHighestExponent.
  void AddScaled(Int128 integer, int exponent);

  void Add(const ExactSum& other);

  // Adds a value in the form of Digits. Returns false, and adds nothing, if it is out of range.
  [[nodiscard]] bool AddLimbs(bool negative, uint32_t first_limb, std::span<const uint64_t> limbs);

  void Clear();

  Digits ToDigits() const;
  bool IsZero() const { return ToDigits().limbs().empty(); }
  bool IsNegative() const { return ToDigits().negative(); }
  WideFloat Magnitude() const;
  double ToDouble() const;  // The nearest float64.

  friend bool operator==(const ExactSum& a, const ExactSum& b);

 private:
  void Touch(int begin, int end);

  int begin_ = kLimbs;  // Lanes outside [begin_, end_) are zero.
  int end_ = 0;
  // Carries wait in each lane's upper half, which takes 2^63 additions to fill.
  std::array<Int128, kInputLimbs> lanes_{};
};

// An exact sum that also takes NaN and infinities, with the outcome that IEEE addition gives them.
struct FloatSum {
  ExactSum finite;
  double nonfinite = 0;  // The sum of the terms that were not finite; 0 if there were none.

  void Add(double value);
  void Add(const FloatSum& other);
  double ToDouble() const;
};

// Many FloatSums side by side, each in 32 bytes while its terms are of like size. The terms within
// 2^28 of a sum's first go into one integer, and only a sum that meets another gets a whole
// FloatSum.
class FloatSums {
 public:
  static constexpr size_t kMostTerms = size_t{1} << 17;
  static constexpr size_t kMostBytes = 32 + sizeof(FloatSum);  // For one sum.

  explicit FloatSums(size_t count = 0) : sums_(count) {}

  // Adds one term to each, at most kMostTerms times.
  void Add(std::span<const double> terms);
  double ToDouble(size_t index) const;

 private:
  struct Sum {
    Int128 near = 0;
    int exponent = 0;  // Of `near`, which may take another while it is zero.
    std::unique_ptr<FloatSum> far;
  };

  std::vector<Sum> sums_;
  size_t terms_ = 0;
};

// The larger or smaller value. NaN wins, and -0 is below +0, so order never matters.
double Maximum(double a, double b);
double Minimum(double a, double b);

// A sum in which each term was counted `copies` times.
struct CopiedSum {
  uint32_t copies = 1;  // At least 1.
  ExactSum sum;
};

// The total of |sum| / copies, added as one fraction and rounded once. The result depends on that
// fraction's value alone, however it was split into terms.
WideFloat SumOfQuotients(std::span<const CopiedSum> terms);

}  // namespace gradcoord
