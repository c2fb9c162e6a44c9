// Clips what a kernel wrote, or the same values on the CPU if there is no card.

#include <cstdio>

#include "gradcoord/worker/accumulator.h"
#include "gradcoord/worker/job.h"
#include "gradcoord/worker/lone_step.h"

__global__ void Fill(float* values) { values[threadIdx.x] = 3 + threadIdx.x; }

int main() {
  float host[] = {3, 4};
  gradcoord::TensorView view = gradcoord::ViewOf(host);
  float* device = nullptr;
  if (cudaMalloc(&device, sizeof host) == cudaSuccess) {
    Fill<<<1, 2>>>(device);
    view = {device, 2, gradcoord::DType::kFloat32, {gradcoord::DeviceType::kCuda, 0}};
  }
  const gradcoord::Gradient gradients[] = {{"w", view}};
  const auto result = gradcoord::LoneStep().Clip(gradients, {.max_norm = 1.0});
  if (!result.ok()) {
    std::fprintf(stderr, "%s\n", gradcoord::Describe(result.status()).c_str());
    return 1;
  }
  std::printf("norm %g on the %s\n", result->norm, device != nullptr ? "GPU" : "CPU");
}
