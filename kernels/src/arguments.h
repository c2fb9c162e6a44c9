#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "gradcoord/kernels/backend.h"

// What every back end checks before it reads or writes anything.
namespace gradcoord::kernels {

std::optional<Error> CheckMeasure(DeviceType device, std::span<const TensorView> tensors,
                                  std::span<const TensorStats> stats);

std::optional<Error> CheckScale(DeviceType device, std::span<const ScaleTask> tasks, Factor factor);

// The addresses that a task's target covers.
struct TargetExtent {
  uintptr_t begin;
  uintptr_t end;
  size_t task;
};

// A back end keeps `scratch` between calls, so that they do not allocate.
std::optional<Error> CheckAdd(DeviceType device, std::span<const AddTask> tasks,
                              std::vector<TargetExtent>& scratch);

std::optional<Error> CheckTerms(DeviceType device, const TermsView& terms);

}  // namespace gradcoord::kernels
