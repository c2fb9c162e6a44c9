// Preloaded into one reference worker, it makes that rank's matrix products go wrong.
// FAULT is "hang", "slow", "nan", "raise" or "kill", and it begins with product number FAULT_AT.

#include <dlfcn.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdlib>
#include <new>
#include <string_view>

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" void cblas_sgemm(int order, int a_form, int b_form, int m, int n, int k, float alpha,
                            const float* a, int a_stride, const float* b, int b_stride, float beta,
                            float* c, int c_stride) {
  constexpr useconds_t kDelay = 3000;
  static const auto product =
      reinterpret_cast<decltype(&cblas_sgemm)>(dlsym(RTLD_NEXT, "cblas_sgemm"));
  static const std::string_view fault = std::getenv("FAULT");
  static int64_t left = std::strtol(std::getenv("FAULT_AT"), nullptr, 10);
  product(order, a_form, b_form, m, n, k, alpha, a, a_stride, b, b_stride, beta, c, c_stride);
  if (--left > 0) return;
  if (fault == "slow") usleep(kDelay);
  if (fault == "nan" && m > 0 && n > 0) c[0] = NAN;
  if (fault == "raise") throw std::bad_alloc();
  if (fault == "kill") raise(SIGKILL);
  while (fault == "hang") pause();
}
