#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "gradcoord/kernels/cuda_backend.h"

// The program behind scripts/gpu-check. It works on the first GPU, and stops at a failed CUDA call.
namespace gradcoord::gpu_check {

// With `small`, each part takes inputs that an emulation can finish.

// Prints a line for each check, and returns whether all passed.
bool CheckPasses(kernels::CudaBackend& gpu, bool small);

struct Model {
  std::string name;
  std::vector<int64_t> tensors;  // The elements of each.
};

std::vector<Model> Models(bool small);

// Prints a line for each type.
void TimePasses(kernels::CudaBackend& gpu, const Model& model, bool small);

// Fills `bytes` of device memory with copies of `pattern`, the last of which may be cut short.
void Repeat(kernels::CudaBackend& gpu, const std::vector<std::byte>& pattern, void* data,
            size_t bytes);

}  // namespace gradcoord::gpu_check
