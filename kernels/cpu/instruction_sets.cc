// Compiles the vector passes once for each instruction set, and lists those that can run here.

// The passes keep vectors in arrays, which rules out SVE. Highway insists on one of its two
// emulated targets; the portable passes stand in for them.
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/instruction_sets.cc"
#include <hwy/foreach_target.h>  // Before any other Highway header.

#include <hwy/highway.h>

#include <cstdint>
#include <vector>

#include "cpu/add-inl.h"
#include "cpu/passes.h"
#include "cpu/read-inl.h"
#include "cpu/terms-inl.h"
#include "cpu/write-inl.h"

#if HWY_ONCE
namespace gradcoord::kernels::cpu {

std::vector<InstructionSet> InstructionSets() {
  std::vector<InstructionSet> sets;
  [[maybe_unused]] const int64_t supported = hwy::SupportedTargets();
#if HWY_TARGETS & HWY_AVX3
  if (supported & HWY_AVX3) {
    sets.push_back({"avx512", N_AVX3::Read, N_AVX3::Write, N_AVX3::Add, N_AVX3::SumTerms});
  }
#endif
#if HWY_TARGETS & HWY_AVX2
  if (supported & HWY_AVX2) {
    sets.push_back({"avx2", N_AVX2::Read, N_AVX2::Write, N_AVX2::Add, N_AVX2::SumTerms});
  }
#endif
#if HWY_TARGETS & HWY_SSE4
  if (supported & HWY_SSE4) {
    sets.push_back({"sse4", N_SSE4::Read, N_SSE4::Write, N_SSE4::Add, N_SSE4::SumTerms});
  }
#endif
#if HWY_TARGETS & HWY_NEON
  if (supported & HWY_NEON) {
    sets.push_back({"neon", N_NEON::Read, N_NEON::Write, N_NEON::Add, N_NEON::SumTerms});
  }
#endif
  sets.push_back({"portable", PortableRead, PortableWrite, PortableAdd, PortableTerms});
  return sets;
}

}  // namespace gradcoord::kernels::cpu
#endif
