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
#include <utility>
#include <vector>

#include "cpu/passes.h"
#include "cpu/read-inl.h"
#include "cpu/sketch-inl.h"
#include "cpu/terms-inl.h"
#include "cpu/write-inl.h"

#if HWY_ONCE
namespace gradcoord::kernels::cpu {

#define GRADCOORD_PASSES(choose) \
  choose(Read), choose(Write), choose(Sum), choose(AddRows), choose(Project)

std::vector<InstructionSet> InstructionSets() {
  // HWY_CHOOSE gives null for a target that was not compiled.
  const std::pair<int64_t, InstructionSet> targets[] = {
      {HWY_AVX3, {"avx512", GRADCOORD_PASSES(HWY_CHOOSE_AVX3)}},
      {HWY_AVX2, {"avx2", GRADCOORD_PASSES(HWY_CHOOSE_AVX2)}},
      {HWY_SSE4, {"sse4", GRADCOORD_PASSES(HWY_CHOOSE_SSE4)}},
      {HWY_NEON, {"neon", GRADCOORD_PASSES(HWY_CHOOSE_NEON)}}};
  std::vector<InstructionSet> sets;
  for (const auto& [target, set] : targets) {
    if ((target & HWY_TARGETS & hwy::SupportedTargets()) != 0) sets.push_back(set);
  }
  sets.push_back(
      {"portable", PortableRead, PortableWrite, PortableTerms, PortableRows, PortableProject});
  return sets;
}

}  // namespace gradcoord::kernels::cpu
#endif
