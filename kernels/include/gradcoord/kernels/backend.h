#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "gradcoord/core/error.h"
#include "gradcoord/core/exact_sum.h"
#include "gradcoord/core/factor.h"
#include "gradcoord/core/float_sum.h"
#include "gradcoord/kernels/tensor_view.h"

namespace gradcoord::kernels {

// What the read pass finds in one tensor.
struct TensorStats {
  double maximum = 0;  // The largest absolute value: NaN if any is NaN, else infinity if any is.
  ExactSum squares;    // Zero when `maximum` is not finite.
};

// One tensor's part of the write pass.
struct ScaleTask {
  TensorView source;  // The owned elements only.
  // `source` itself, perhaps longer, or a separate float32 or float64 buffer at least as long.
  // Its elements past the source's are padding, and become zero.
  TensorView target;
};

// One tensor's part of the add pass.
struct AddTask {
  TensorView source;
  TensorView target;       // float32 or float64, as long as `source`.
  bool overwrite = false;  // Sets the target to the source, whatever it held.
};

// Loss terms: arrays of one length, each float32 or float64.
struct TermsView {
  TensorView values;
  std::optional<TensorView> normalizers;  // 1 each if absent.
  std::optional<MaskView> valid;          // All valid if absent.
};

// The totals over the valid positions. The others add nothing, whatever they hold.
struct TermStats {
  FloatSum values;
  ExactSum normalizers;  // Without any that are not finite.
  int64_t count = 0;
  bool bad_normalizer = false;  // One is below zero or not finite.
};

// The passes over the tensors of one device. Results have the same bits on every back end, for any
// thread count and whatever floating-point mode the caller has set. One call at a time.
class Backend {
 public:
  virtual ~Backend() = default;

  // The read pass. Overwrites stats[i] with what tensors[i] holds.
  [[nodiscard]] virtual std::optional<Error> Measure(std::span<const TensorView> tensors,
                                                     std::span<TensorStats> stats) = 0;

  // The write pass, over finite values: target = source * factor, within 2 ulp. In place, a factor
  // of one writes only the padding. No two tasks overlap.
  [[nodiscard]] virtual std::optional<Error> Scale(std::span<const ScaleTask> tasks,
                                                   Factor factor) = 0;

  // The add pass: target += source, added in float64 and then rounded to the target. NaN and
  // infinity carry through, though a NaN's bits may differ between back ends. Sources may overlap
  // each other; a target that overlaps anything is refused.
  [[nodiscard]] virtual std::optional<Error> Add(std::span<const AddTask> tasks) = 0;

  // Overwrites `stats` with the exact totals of `terms`.
  [[nodiscard]] virtual std::optional<Error> SumTerms(const TermsView& terms, TermStats& stats) = 0;
};

// The CPU back end, on at most `threads` threads, the caller's included.
std::unique_ptr<Backend> MakeCpuBackend(int threads);

}  // namespace gradcoord::kernels
