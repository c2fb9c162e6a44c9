#pragma once

#include <cstddef>
#include <cstdint>

#include "gradcoord/core/factor.h"
#include "gradcoord/kernels/tensor_view.h"

// What the host and the kernels agree on. A launch has a table of tasks of one type, each cut into
// tiles. The tiles are numbered through the whole table, and each block takes a run of them.
namespace gradcoord::kernels::cuda {

inline constexpr int kWarpThreads = 32;
inline constexpr int kBlockThreads = 128;
inline constexpr int kVectorBytes = 16;

struct Task {
  const std::byte* source = nullptr;
  std::byte* target = nullptr;  // Elements, or a sum's record.
  union {
    const uint8_t* valid = nullptr;  // For loss terms; null if all are.
    uint64_t position;               // For a checksum or a projection: that of the first element.
  };
  int64_t size = 0;    // Of the source.
  int64_t extent = 0;  // The elements to visit: the source's, and any padding.
  int64_t first_tile = 0;
  int64_t end_tile = 0;
  int lead = 0;  // Tiles start this many elements early, so that their vectors are aligned.
  bool overwrite = false;

  constexpr int64_t Tiles(int tile_elements) const {
    return (lead + extent - 1) / tile_elements + 1;
  }
};

// What the host decided while a queued step's stream waited.
struct Decision {
  Factor factor;
  uint64_t salt = 0;      // Added to positions,
  uint32_t projects = 0;  // if the projections are wanted.
  uint32_t clears = 0;    // Every target becomes zero.
};

struct Launch {
  const Task* tasks = nullptr;  // None is empty.
  int64_t count = 0;
  int64_t tiles = 0;
  Factor factor;
  const Decision* decision = nullptr;  // On the device. If given, it has the factor.
};

// A projection has one task and no table. Its target is a sketch::Projection.
struct ProjectLaunch {
  Task task;
  double weight = 0;
};

// How one type's values, or their squares, are summed: see warp_sum.cuh.
struct SumShape {
  static constexpr int kSliceBits = 46;
  static constexpr int kDigitBits = 32;

  int power;      // 1 for values, 2 for squares.
  int precision;  // The bits of a significand.
  int slices;
  int min_exponent;  // Of a value, once it is a float32 or a float64.
  int max_exponent;

  // The exponent of a slice's unit, when the largest value has the exponent `top`.
  constexpr int Grid(int top, int slice) const {
    return power * (top + 1) + 1 - kSliceBits * (slice + 1);
  }
  // How far below `top` an exponent may lie for the slices to hold every bit of its term.
  constexpr int Spread() const { return (kSliceBits * slices - 1) / power - precision; }
  // The exponent of digit 0's unit.
  constexpr int Lowest() const { return Grid(min_exponent, slices - 1); }
  // A slice's total covers three digits, and one more takes the carry.
  constexpr int Digits() const { return (Grid(max_exponent, 0) - Lowest()) / kDigitBits + 4; }
};

constexpr SumShape SquaresShape(DType dtype) {
  if (dtype == DType::kFloat16) return {2, 11, 2, -24, 15};
  if (dtype == DType::kBFloat16) return {2, 8, 2, -126, 127};
  if (dtype == DType::kFloat32) return {2, 24, 3, -126, 127};
  return {2, 53, 4, -1022, 1023};
}

constexpr SumShape TermsShape(DType dtype) {
  return dtype == DType::kFloat32 ? SumShape{1, 24, 2, -126, 127} : SumShape{1, 53, 3, -1022, 1023};
}

// A sum's record is 64-bit words that start as zeros: these, then signed digits, lowest first.
using Word = unsigned long long;        // The type of CUDA's atomics.
inline constexpr int kMaximumWord = 0;  // Of the read pass: a float64's bits.
inline constexpr int kChecksumWord = 1;
inline constexpr int kFlagsWord = 0;  // Of loss terms.
inline constexpr int kCountWord = 1;
inline constexpr int kFirstDigitWord = 2;

inline constexpr unsigned kSawNan = 1;
inline constexpr unsigned kSawPlusInfinity = 2;
inline constexpr unsigned kSawMinusInfinity = 4;
inline constexpr unsigned kSawNegative = 8;

template <typename Argument>
struct KernelOf {
  void (*function)(Argument) = nullptr;
  int tile_elements = 0;
  int resident_blocks = 0;  // Its launch bounds fit so many on a multiprocessor.
};

using Kernel = KernelOf<Launch>;

Kernel ReadKernel(DType dtype, bool checksum = false);
KernelOf<ProjectLaunch> ProjectKernel(DType dtype);
Kernel QueuedProjectKernel(DType dtype);  // Each task's record is a sketch::Projection.
Kernel TermsKernel(DType dtype);
Kernel WriteKernel(DType source, DType target, Factor factor);  // As Backend::Write.
Kernel ScaleKernel(DType source, DType target);                 // For any factor.

}  // namespace gradcoord::kernels::cuda
