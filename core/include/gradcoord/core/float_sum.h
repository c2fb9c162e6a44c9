#pragma once

#include "gradcoord/core/exact_sum.h"

namespace gradcoord {

// An exact sum that also takes NaN and infinities, with the outcome that IEEE addition gives them.
struct FloatSum {
  ExactSum finite;
  double nonfinite = 0;  // The sum of the terms that were not finite; 0 if there were none.

  void Add(double value);
  void Add(const FloatSum& other);
  double ToDouble() const;
};

// The larger or smaller value. NaN wins, and -0 is below +0, so order never matters.
double Maximum(double a, double b);
double Minimum(double a, double b);

}  // namespace gradcoord
