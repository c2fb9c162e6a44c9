#pragma once

#include <gtest/gtest.h>

#include <cfenv>
#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace gradcoord::test {

#if defined(__x86_64__)
inline constexpr uint64_t kFlushSubnormals = 0x8040;  // Flush-to-zero and denormals-are-zero.
inline uint64_t Control() { return _mm_getcsr(); }
inline void SetControl(uint64_t control) { _mm_setcsr(control); }
#elif defined(__aarch64__)
inline constexpr uint64_t kFlushSubnormals = uint64_t{1} << 24;
inline uint64_t Control() {
  uint64_t control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  return control;
}
inline void SetControl(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control)); }
#else
inline constexpr uint64_t kFlushSubnormals = 0;
inline uint64_t Control() { return std::fegetround(); }
inline void SetControl(uint64_t /*control*/) {}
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

inline constexpr int kRoundings[] = {FE_TONEAREST, FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};

}  // namespace gradcoord::test
