#include "gradcoord/core/elementwise_sum.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "gradcoord/core/check.h"
#include "gradcoord/core/float_mode.h"

namespace gradcoord {
namespace {

// Knuth's two-sum: the rounded sum, and exactly what the rounding lost. That is not finite if a
// term is not, or if anything overflows.
std::pair<double, double> TwoSum(double a, double b) {
  const double sum = a + b;
  const double from_b = sum - a;
  return {sum, (a - (sum - from_b)) + (b - from_b)};
}

// Stops before the first term that a pair cannot take exactly, and returns how many it has added.
// These two are not inlined, so that their arithmetic stays inside the caller's mode.
[[gnu::noinline]] size_t AddToPairs(std::span<const double> terms, double* high, double* low) {
  for (size_t i = 0; i < terms.size(); ++i) {
    const auto [new_high, carried] = TwoSum(high[i], terms[i]);
    const auto [new_low, lost] = TwoSum(low[i], carried);
    if (lost != 0) return i;
    high[i] = new_high;
    low[i] = new_low;
  }
  return terms.size();
}

[[gnu::noinline]] void RoundPairs(const double* high, const double* low, std::span<double> sums) {
  for (size_t i = 0; i < sums.size(); ++i) {
    const double sum = high[i] + low[i];
    sums[i] = std::isnan(sum) ? std::numeric_limits<double>::quiet_NaN() : sum;
  }
}

}  // namespace

ElementwiseSum::ElementwiseSum(std::span<const double> first)
    : size_(first.size()), high_(first.begin(), first.end()), low_(size_) {}

void ElementwiseSum::Add(std::span<const double> terms) {
  GRADCOORD_CHECK(terms.size() == size_);
  if (wide_) return wide_->Add(terms);
  const DefaultFloatMode mode;
  const size_t added = AddToPairs(terms, high_.data(), low_.data());
  if (added == size_) return;
  std::vector<double> rest(size_);
  std::ranges::copy(terms.subspan(added), &rest[added]);
  wide_.emplace(size_).Add(std::exchange(high_, {}));
  wide_->Add(std::exchange(low_, {}));
  wide_->Add(rest);
}

void ElementwiseSum::Round(std::span<double> sums) const {
  GRADCOORD_CHECK(sums.size() == size_);
  if (wide_) {
    for (size_t i = 0; i < size_; ++i) sums[i] = wide_->ToDouble(i);
    return;
  }
  const DefaultFloatMode mode;
  RoundPairs(high_.data(), low_.data(), sums);
}

}  // namespace gradcoord
