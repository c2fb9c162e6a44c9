#pragma once

#include <vector>

#include "gradcoord/worker/accumulator.h"
#include "worker/cluster.h"

// Short ways to feed an accumulator whose one tensor is "w".
namespace gradcoord::test {

using Floats = std::vector<float>;
using Stepped = absl::StatusOr<std::optional<WindowResult>>;

inline Stepped Feed(Accumulator& accumulator, Floats values,
                    const LocalLoss& loss = {.weight = 1}) {
  const NamedTensor tensor{"w", ViewOf(values)};
  return accumulator.Step({&tensor, 1}, loss);
}

// The result of a call that must finish a window.
inline WindowResult Finished(Stepped stepped) {
  std::optional<WindowResult> result = Must(std::move(stepped));
  if (!result) DieUnlessOk(absl::InternalError("end of the call without a window"));
  return result.value_or(WindowResult());
}

template <typename Real = float>
std::vector<Real> Elements(const WindowResult& result, size_t tensor = 0) {
  const TensorView view = result.gradients[tensor].values.value_or(TensorView());
  const auto* data = static_cast<const Real*>(view.data);
  return {data, data + view.size};
}

inline AccumulatorOptions Unclipped(int64_t steps, Normalize normalize = Normalize::kWeight) {
  return {.steps = steps, .normalize = normalize, .settings = {.max_norm = std::nullopt}};
}

}  // namespace gradcoord::test
