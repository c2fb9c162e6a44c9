#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cpu/checksummer.h"
#include "gradcoord/kernels/backend.h"

// The passes over one run of elements, on one thread, in the default floating-point mode.
namespace gradcoord::kernels::cpu {

// Returns the largest magnitude, which is NaN if any is. If it is finite, the squares have been
// added to `squares`; otherwise some of them may have been. `checksum`, unless it is null, is kept
// up with the pass.
using ReadPass = double(DType dtype, const std::byte* data, size_t count, ExactSum& squares,
                        Checksummer* checksum);

// As Backend::Write, for a source and a target that are equally long.
using WritePass = void(const AddTask& task, Factor factor);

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

// Adds the run to `totals`.
using TermPass = void(const TermRun& run, TermTotals& totals);

// Adds whole groups of kSignGroup elements to `total`. The position `first` starts a group.
using ProjectPass = void(DType dtype, const std::byte* data, size_t groups, uint64_t first,
                         sketch::Projection& total);

struct InstructionSet {
  const char* name;
  ReadPass* read;
  WritePass* write;
  TermPass* terms;
  RowPass* rows;
  ProjectPass* project;
};

// Those that this machine can run, fastest first.
std::vector<InstructionSet> InstructionSets();

// Plain C++. These take over wherever the vector code does not apply.
double PortableRead(DType dtype, const std::byte* data, size_t count, ExactSum& squares,
                    Checksummer* checksum);
void PortableWrite(const AddTask& task, Factor factor);
void PortableTerms(const TermRun& run, TermTotals& totals);
void PortableRows(const std::byte* data, size_t rows, uint32_t first_row, ColumnSums& sums);
void PortableProject(DType dtype, const std::byte* data, size_t groups, uint64_t first,
                     sketch::Projection& total);

}  // namespace gradcoord::kernels::cpu
