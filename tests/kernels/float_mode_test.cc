#include <cfenv>
#include <cstdint>

#include "kernels/backend_test.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace gradcoord::test {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushSubnormals = 0x8040;  // Flush-to-zero and denormals-are-zero.
uint64_t Control() { return _mm_getcsr(); }
void SetControl(uint64_t control) { _mm_setcsr(control); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushSubnormals = uint64_t{1} << 24;
uint64_t Control() {
  uint64_t control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  return control;
}
void SetControl(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control)); }
#else
constexpr uint64_t kFlushSubnormals = 0;
uint64_t Control() { return std::fegetround(); }
void SetControl(uint64_t /*control*/) {}
#endif

// Flushes subnormals, rounds as told and, where the hardware can, traps, until it is destroyed.
class UnusualMode {
 public:
  explicit UnusualMode(int rounding) {
    std::fegetenv(&saved_);
    std::feclearexcept(FE_ALL_EXCEPT);
    std::fesetround(rounding);
    SetControl(Control() | kFlushSubnormals);
#ifdef __GLIBC__
    feenableexcept(FE_OVERFLOW | FE_INVALID);
#endif
    control_ = Control();
  }

  ~UnusualMode() {
    const uint64_t control = Control();
    const int raised = std::fetestexcept(FE_ALL_EXCEPT);
    std::fesetenv(&saved_);
    EXPECT_EQ(control, control_) << "the caller's mode was not restored";
    EXPECT_EQ(raised, 0);
  }

 private:
  std::fenv_t saved_{};
  uint64_t control_ = 0;
};

constexpr int kRoundings[] = {FE_TONEAREST, FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};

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
