// The emulation's own warp shuffles.

#include "emulation.h"

#include <gtest/gtest.h>

#include <vector>

#include "gradcoord/core/check.h"

namespace gradcoord::test {
namespace {

constexpr unsigned kThreads = 64;
constexpr unsigned kWholeWarp = 0xffffffff;

// What each thread of two blocks wrote.
std::vector<double> Results(void (*kernel)(double*)) {
  std::vector<double> results(2 * kThreads);
  double* data = results.data();
  void* arguments[] = {static_cast<void*>(&data)};
  GRADCOORD_CHECK(cudaLaunchKernel<void(double*)>(kernel, dim3(2), dim3(kThreads), arguments, 0,
                                                  nullptr) == cudaSuccess);
  GRADCOORD_CHECK(cudaDeviceSynchronize() == cudaSuccess);
  return results;
}

TEST(Emulation, ShuffleGivesEachLaneAllTheBitsOfItsPartner) {
  const std::vector<double> results = Results([](double* out) {
    const unsigned i = blockIdx.x * kThreads + threadIdx.x;
    out[i] = __shfl_xor_sync(kWholeWarp, i + 0.1, 21) +
             __shfl_xor_sync(kWholeWarp, 1000.0F * static_cast<float>(i), 2);
  });
  for (unsigned i = 0; i < results.size(); ++i) {
    EXPECT_EQ(results[i], (i ^ 21) + 0.1 + 1000 * (i ^ 2)) << i;
  }
}

TEST(EmulationDeathTest, ShuffleThatALaneMissesStopsTheProgram) {
  const auto kernel = [](double* out) {
    if (threadIdx.x != 7) *out = __shfl_xor_sync(kWholeWarp, 1.0, 1);
  };
  EXPECT_DEATH(Results(kernel), "did not all reach");
}

}  // namespace
}  // namespace gradcoord::test
