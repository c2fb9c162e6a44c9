#pragma once

#include <cstddef>
#include <vector>

#include "gradcoord/core/exact_sum.h"
#include "gradcoord/core/factor.h"
#include "gradcoord/kernels/tensor_view.h"

// The two passes over one run of elements, on one thread, in the default floating-point mode.
namespace gradcoord::kernels::cpu {

// Returns the largest magnitude, which is NaN if any is. If it is finite, the squares have been
// added to `squares`; otherwise some of them may have been.
using ReadPass = double(DType dtype, const std::byte* data, size_t count, ExactSum& squares);

// Elements to multiply, in place or into a separate float32 or float64 buffer.
struct WriteRun {
  DType source_type;
  DType target_type;
  const std::byte* source;
  std::byte* target;
  size_t count;
};

// The factor is not zero.
using WritePass = void(const WriteRun& run, Factor factor);

struct InstructionSet {
  const char* name;
  ReadPass* read;
  WritePass* write;
};

// Those that this machine can run, fastest first.
std::vector<InstructionSet> InstructionSets();

// Plain C++. These define the results, and take over wherever the vector code does not apply.
double PortableRead(DType dtype, const std::byte* data, size_t count, ExactSum& squares);
void PortableWrite(const WriteRun& run, Factor factor);

// The factor as one number that is normal in the type that products for `target` are formed in:
// float32 for the 16-bit types, float64 for the others. Zero if it lies outside that type.
double Multiplier(Factor factor, DType target);

}  // namespace gradcoord::kernels::cpu
