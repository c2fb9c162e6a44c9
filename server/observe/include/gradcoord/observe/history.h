#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace gradcoord::observe {

// The finite values of one quantity over some steps.
struct Spread {
  uint64_t count = 0;
  double low = 0;
  double high = 0;
  double mean = 0;

  void Merge(const Spread& other);
};

// Steps that ran one after another, and are drawn as one point.
struct StepRange {
  uint64_t steps = 0;
  int64_t first_step = 0;
  int64_t last_step = 0;
  uint64_t epoch = 0;      // Of the last step.
  bool nonfinite = false;  // Some step had a NaN or an infinity.
  Spread loss;
  Spread norm;
};

// A whole run's loss and norm in bounded memory: when it is full, neighbours merge, and extremes
// survive. Steps stay in the order in which they ran, so those that an epoch repeats appear twice.
// It is a plain value, of which the Monitor keeps one for each job.
class History {
 public:
  static constexpr size_t kRanges = 256;

  void Add(int64_t step, uint64_t epoch, std::optional<double> loss, double norm);

  const std::vector<StepRange>& ranges() const { return ranges_; }

  // How many steps each range holds. The last may hold fewer.
  uint64_t stride() const { return stride_; }

 private:
  std::vector<StepRange> ranges_;
  uint64_t stride_ = 1;
};

}  // namespace gradcoord::observe
