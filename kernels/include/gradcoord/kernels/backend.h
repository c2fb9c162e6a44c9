#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradcoord/core/error.h"
#include "gradcoord/core/exact_sum.h"
#include "gradcoord/core/factor.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/kernels/extents.h"
#include "gradcoord/kernels/tensor_view.h"

namespace gradcoord::kernels {

inline bool IsOnGpu(const TensorView& view) { return view.device.type == DeviceType::kCuda; }

// The elements from `begin` to `end`, which exist.
inline TensorView Part(TensorView view, int64_t begin, int64_t end) {
  view.data = static_cast<std::byte*>(view.data) + begin * ElementBytes(view.dtype);
  view.size = end - begin;
  return view;
}

// Why `view` is not `size` elements of float32 or float64 on `device`, as words to follow its name.
std::optional<std::string> CheckFloats(const TensorView& view, Device device, int64_t size);

// What the read pass finds in one tensor.
struct TensorStats {
  double maximum = 0;  // The largest absolute value: NaN if any is NaN, else infinity if any is.
  ExactSum squares;    // Zero when `maximum` is not finite.
  // Of the elements' bits and positions, if it was asked for and `maximum` is finite, else zero.
  // Bits that are all zero add nothing, and the checksums of a tensor's parts add up to the
  // whole's, modulo 2^64. Positions that lie a multiple of 256 GiB apart count as the same.
  uint64_t checksum = 0;
};

inline void AddWeighted(const sketch::Projection& part, double weight, sketch::Projection& total) {
  for (int i = 0; i < sketch::kBuckets; ++i) total.sums[i] += weight * part.sums[i];
  total.squares += weight * part.squares;
}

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

// The totals over the valid positions. The others add nothing, whatever they hold.
struct TermStats {
  FloatSum values;
  ExactSum normalizers;              // Without any that are not finite,
  double nonfinite_normalizers = 0;  // which total this.
  int64_t count = 0;
  bool bad_normalizer = false;  // One is below zero or not finite.
};

// The totals over the valid positions of one of the arrays.
struct TermTotals {
  FloatSum sum;
  int64_t count = 0;
  bool negative = false;  // Whether any is below zero.
};

// The passes over tensors. This class checks their arguments, and a back end derives from it to do
// the work. Results have the same bits on every back end, for any thread count and whatever
// floating-point mode the caller has set. Its owner makes one call at a time.
class Backend {
 public:
  virtual ~Backend() = default;

  // The read pass. Overwrites stats[i] with what tensors[i] holds. If `firsts` is given, it has the
  // position of each tensor's first element, or kNoChecksum.
  static constexpr int64_t kNoChecksum = -1;
  [[nodiscard]] std::optional<Error> Measure(std::span<const TensorView> tensors,
                                             std::span<TensorStats> stats,
                                             std::span<const int64_t> firsts = {});

  // The write pass, over finite values: target = source * factor, within 2 ulp. In place, a factor
  // of one writes only the padding. No two tasks overlap.
  [[nodiscard]] std::optional<Error> Scale(std::span<const ScaleTask> tasks, Factor factor);

  // The add pass: target += source, added in float64 and then rounded to the target. NaN and
  // infinity carry through, though a NaN's bits may differ between back ends. Sources may overlap
  // each other; a target that overlaps anything is refused.
  [[nodiscard]] std::optional<Error> Add(std::span<const AddTask> tasks);

  // Overwrites `stats` with the exact totals of `terms`.
  [[nodiscard]] std::optional<Error> SumTerms(const LossTerms& terms, TermStats& stats);

  // Adds the projection of `view` times `weight` to `total`, which is in the memory of the view's
  // device: see Projections. These sums are rounded, so unlike the others their bits may vary.
  [[nodiscard]] std::optional<Error> Project(const TensorView& view, uint64_t first, double weight,
                                             sketch::Projection* total);

 protected:
  static int64_t FirstOf(std::span<const int64_t> firsts, size_t index) {
    return firsts.empty() ? kNoChecksum : firsts[index];
  }

  // Tensors on any other type of device than `only` are refused.
  explicit Backend(std::optional<DeviceType> only) : only_(only) {}

 private:
  friend class Backends;

  // The work, on checked arguments and in the default floating-point mode. Read and Write pass over
  // the tensors of another type of device, and leave their results alone.
  virtual std::optional<Error> Read(std::span<const TensorView> tensors,
                                    std::span<TensorStats> stats,
                                    std::span<const int64_t> firsts) = 0;
  // The add pass if the factor is one, else the write pass, whose tasks all overwrite. A target's
  // elements past its source's become zero.
  virtual std::optional<Error> Write(std::span<const AddTask> tasks, Factor factor) = 0;
  // Fills totals[i], which is empty, from arrays[i]. `valid` is null if all positions are.
  virtual std::optional<Error> Sum(std::span<const TensorView> arrays, const uint8_t* valid,
                                   std::span<TermTotals> totals) = 0;
  // The view is not empty.
  virtual std::optional<Error> AddProjection(const TensorView& view, uint64_t first, double weight,
                                             sketch::Projection* total) = 0;

  const std::optional<DeviceType> only_;
  // Kept between calls, so that they do not allocate.
  std::vector<AddTask> writes_;
  Extents targets_;
};

}  // namespace gradcoord::kernels
