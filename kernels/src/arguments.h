#pragma once

#include <optional>
#include <span>

#include "gradcoord/kernels/backend.h"

// What every back end checks before it reads or writes anything.
namespace gradcoord::kernels {

std::optional<Error> CheckMeasure(DeviceType device, std::span<const TensorView> tensors,
                                  std::span<const TensorStats> stats);

std::optional<Error> CheckScale(DeviceType device, std::span<const ScaleTask> tasks, Factor factor);

}  // namespace gradcoord::kernels
