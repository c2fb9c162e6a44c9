#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "gradcoord/core/exact_sum.h"

namespace gradcoord {

// The exact sum of lists of equal length, with the bits of a FloatSum for each element. It is a
// value, and works in any floating-point mode.
//
// Two float64 hold a sum exactly while its terms are finite and span about a hundred bits, and
// adding to them is several times faster than to integers. Past that, all move to FloatSums.
class ElementwiseSum {
 public:
  // The move adds the two halves as terms, in place of at least one list.
  static constexpr size_t kMostLists = FloatSums::kMostTerms - 2;
  static constexpr size_t kMostBytes = FloatSums::kMostBytes;  // For one element.

  explicit ElementwiseSum(std::span<const double> first);

  void Add(std::span<const double> terms);

  // Each sum, rounded once.
  void Round(std::span<double> sums) const;

 private:
  size_t size_;
  std::vector<double> high_;  // Each sum is high + low, until there is `wide_`.
  std::vector<double> low_;
  std::optional<FloatSums> wide_;
};

}  // namespace gradcoord
