#pragma once

#include <optional>
#include <span>

#include "gradcoord/kernels/backend.h"
#include "gradcoord/kernels/extents.h"

// What every back end checks before it reads or writes anything.
namespace gradcoord::kernels {

std::optional<Error> CheckMeasure(DeviceType device, std::span<const TensorView> tensors,
                                  std::span<const TensorStats> stats);

std::optional<Error> CheckScale(DeviceType device, std::span<const ScaleTask> tasks, Factor factor);

// A back end keeps `scratch` between calls, so that they do not allocate.
std::optional<Error> CheckAdd(DeviceType device, std::span<const AddTask> tasks, Extents& scratch);

std::optional<Error> CheckTerms(DeviceType device, const TermsView& terms);

}  // namespace gradcoord::kernels
