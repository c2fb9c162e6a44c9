#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "gradcoord/kernels/backend.h"

namespace gradcoord::kernels {

// The instruction sets that this build can use on this machine, fastest first. The last is always
// "portable", which is plain C++.
std::vector<std::string> CpuInstructionSets();

// Choices that change the CPU back end's speed and never its results.
struct CpuOptions {
  int threads = 1;                            // At most this many, the caller's included.
  std::string instruction_set;                // One of CpuInstructionSets; empty for the fastest.
  size_t bytes_per_thread = size_t{1} << 19;  // Less work than this is not worth waking a thread.
};

// Null if the instruction set is not one of CpuInstructionSets.
std::unique_ptr<Backend> MakeCpuBackend(const CpuOptions& options);

}  // namespace gradcoord::kernels
