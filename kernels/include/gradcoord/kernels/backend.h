#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "gradcoord/core/error.h"
#include "gradcoord/core/exact_sum.h"
#include "gradcoord/core/factor.h"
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
};

// The CPU back end, on at most `threads` threads, the caller's included.
std::unique_ptr<Backend> MakeCpuBackend(int threads);

}  // namespace gradcoord::kernels
