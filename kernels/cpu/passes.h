#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "gradcoord/core/exact_sum.h"
#include "gradcoord/core/factor.h"
#include "gradcoord/core/float_sum.h"
#include "gradcoord/kernels/tensor_view.h"

// The passes over one run of elements, on one thread, in the default floating-point mode.
namespace gradcoord::kernels::cpu {

// Returns the largest magnitude, which is NaN if any is. If it is finite, the squares have been
// added to `squares`; otherwise some of them may have been.
using ReadPass = double(DType dtype, const std::byte* data, size_t count, ExactSum& squares);

// Elements and where their results go: in place, or a separate float32 or float64 buffer.
struct WriteRun {
  DType source_type;
  DType target_type;
  const std::byte* source;
  std::byte* target;
  size_t count;

  WriteRun After(size_t done) const {
    return {source_type, target_type, source + done * ElementBytes(source_type),
            target + done * ElementBytes(target_type), count - done};
  }
};

// The factor is not zero.
using WritePass = void(const WriteRun& run, Factor factor);

// The target is separate.
using AddPass = void(const WriteRun& run, bool overwrite);

// One array of loss terms, float32 or float64.
struct TermRun {
  DType dtype;
  const std::byte* data;
  const uint8_t* valid;  // Null if all are.
  size_t count;

  TermRun Part(size_t begin, size_t length) const {
    return {dtype, data + begin * ElementBytes(dtype), valid == nullptr ? nullptr : valid + begin,
            length};
  }
};

// Of the valid terms.
struct TermTotals {
  FloatSum sum;
  int64_t count = 0;
  bool negative = false;  // Whether any is below zero.
};

// Adds the run to `totals`.
using TermPass = void(const TermRun& run, TermTotals& totals);

struct InstructionSet {
  const char* name;
  ReadPass* read;
  WritePass* write;
  AddPass* add;
  TermPass* terms;
};

// Those that this machine can run, fastest first.
std::vector<InstructionSet> InstructionSets();

// Plain C++. These define the results, and take over wherever the vector code does not apply.
double PortableRead(DType dtype, const std::byte* data, size_t count, ExactSum& squares);
void PortableWrite(const WriteRun& run, Factor factor);
void PortableAdd(const WriteRun& run, bool overwrite);
void PortableTerms(const TermRun& run, TermTotals& totals);

// The factor as one number that is normal in the type that products for `target` are formed in:
// float32 for the 16-bit types, float64 for the others. Zero if it lies outside that type.
double Multiplier(Factor factor, DType target);

}  // namespace gradcoord::kernels::cpu
