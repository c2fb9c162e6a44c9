#include <cfenv>

#include "kernels/backend_test.h"
#include "kernels/unusual_mode.h"

namespace gradcoord::test {
namespace {

TEST_P(BackendTest, MeasureUnderTheCallersFloatModeIsExactAndRestoresIt) {
  for (const int rounding : kRoundings) {
    // New threads inherit the mode of the call that starts them.
    const auto threaded = GetParam().make(rounding == FE_UPWARD ? 1 : 3);
    for (const DType dtype : kDTypes) {
      for (const int high : {0, 30}) {
        const Patterns elements = RandomElements(random(), dtype, 3001, 0, high);
        const Tensor tensor(memory(), dtype, elements);
        kernels::TensorStats stats;
        {
          const UnusualMode mode(rounding);
          stats = MeasureOne(*threaded, tensor.view());
        }
        ASSERT_EQ(stats.maximum, LargestMagnitude(dtype, elements)) << DTypeName(dtype);
        ASSERT_EQ(ToRational(stats.squares), SumOfSquares(dtype, elements)) << DTypeName(dtype);
      }
    }
  }
}

TEST_P(BackendTest, ScaleUnderTheCallersFloatModeGivesTheSameBitsAndRestoresIt) {
  for (const int rounding : kRoundings) {
    const auto threaded = GetParam().make(rounding == FE_UPWARD ? 1 : 3);
    for (const ScaleCase types : AllScaleCases()) {
      Patterns elements = RandomElements(random(), types.source, 1001, 0, 3);
      elements[5] = Pattern(types.source, TopField(types.source), 0) - 1;
      for (const Factor factor : {Factor{1.1, -2}, Factor{1.7, 1}}) {
        const Patterns expected = ScaleOne(backend(), memory(), types, elements, factor);
        const UnusualMode mode(rounding);
        ASSERT_TRUE(ScaleOne(*threaded, memory(), types, elements, factor) == expected) << types;
      }
    }
  }
}

}  // namespace
}  // namespace gradcoord::test
