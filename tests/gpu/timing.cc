#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>

#include "cuda/gpu_tensor.h"
#include "gpu/check.h"
#include "src/formats.h"

namespace gradcoord::gpu_check {
namespace {

using test::Require;

constexpr Device kGpu{DeviceType::kCuda, 0};

void Append(std::vector<int64_t>& tensors, int times, const std::vector<int64_t>& layer) {
  for (int i = 0; i < times; ++i) tensors.insert(tensors.end(), layer.begin(), layer.end());
}

Model Gpt2() {
  constexpr int64_t kWide = 768;
  Model model{"GPT-2", {50257 * kWide, 1024 * kWide, kWide, kWide}};
  Append(model.tensors, 12,
         {kWide, kWide, 3 * kWide * kWide, 3 * kWide, kWide * kWide, kWide, kWide, kWide,
          4 * kWide * kWide, 4 * kWide, 4 * kWide * kWide, kWide});
  return model;
}

// An eighth of each parameter of a 32-layer model with gated feed-forward blocks.
Model SevenBillionShard() {
  constexpr int64_t kRows = 4096 / 8;
  Model model{"7B-shard", {32000 * kRows, 32000 * kRows, kRows}};
  Append(model.tensors, 32 * 4, {4096 * kRows});
  Append(model.tensors, 32 * 3, {11008 * kRows});
  Append(model.tensors, 32 * 2, {kRows});
  return model;
}

std::vector<std::byte> NormalValues(DType dtype, size_t count) {
  std::vector<std::byte> bytes(count * ElementBytes(dtype));
  std::mt19937 random(1);
  std::normal_distribution<double> normal(0, 1e-3);
  kernels::WithFormat(dtype, [&]<typename F>(F) {
    for (size_t i = 0; i < count; ++i) F::Store(F::Encode(normal(random)), bytes.data(), i);
  });
  return bytes;
}

// The median, on the host's clock, from the call until the device has finished.
template <typename Work>
double Milliseconds(int runs, const Work& work) {
  std::vector<double> times;
  for (int run = 0; run <= runs; ++run) {
    const auto start = std::chrono::steady_clock::now();
    work();
    GRADCOORD_CHECK(cudaStreamSynchronize(nullptr) == cudaSuccess);
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    if (run > 0) times.push_back(time.count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

}  // namespace

std::vector<Model> Models(bool small) {
  std::vector<Model> models{{"64-large", std::vector<int64_t>(64, 1 << 24)},
                            Gpt2(),
                            SevenBillionShard(),
                            {"2000-small", std::vector<int64_t>(2000, 256)}};
  if (!small) return models;
  for (Model& model : models) {
    model.tensors.resize(8);
    for (int64_t& elements : model.tensors) elements = std::min<int64_t>(elements, 8192);
  }
  return models;
}

void TimePasses(kernels::CudaBackend& gpu, const Model& model, bool small) {
  int64_t total = 0;
  for (const int64_t elements : model.tensors) total += elements;
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat64}) {
    const size_t width = ElementBytes(dtype);
    const DType sum_type = dtype == DType::kFloat64 ? dtype : DType::kFloat32;
    const size_t sum_width = ElementBytes(sum_type);
    std::shared_ptr<void> gradients;
    std::shared_ptr<void> sums;
    std::optional<Error> error = gpu.Allocate(kGpu.index, total * width, gradients);
    if (!error) error = gpu.Allocate(kGpu.index, total * sum_width, sums);
    std::printf("%-11s %-9s", model.name.c_str(), DTypeName(dtype));
    if (error) {
      std::printf(" skipped: %s\n", error->message.c_str());
      continue;
    }
    Repeat(gpu, NormalValues(dtype, small ? 1 << 12 : 1 << 20), gradients.get(), total * width);

    std::vector<TensorView> views;
    std::vector<kernels::ScaleTask> scales;
    std::vector<kernels::AddTask> additions;
    int64_t first = 0;
    for (const int64_t elements : model.tensors) {
      const TensorView view{static_cast<std::byte*>(gradients.get()) + first * width, elements,
                            dtype, kGpu};
      views.push_back(view);
      scales.push_back({view, view});
      additions.push_back(
          {view,
           {static_cast<std::byte*>(sums.get()) + first * sum_width, elements, sum_type, kGpu}});
      first += elements;
    }
    std::vector<kernels::TensorStats> stats(views.size());
    const int runs = small ? 1 : 21;
    const double read = Milliseconds(runs, [&] { Require(gpu.Measure(views, stats)); });
    const double write = Milliseconds(runs, [&] { Require(gpu.Scale(scales, {1.9, -1})); });
    const double add = Milliseconds(runs, [&] { Require(gpu.Add(additions)); });
    const double copy = Milliseconds(runs, [&] {
      GRADCOORD_CHECK(cudaMemcpyAsync(sums.get(), gradients.get(), total * width,
                                      cudaMemcpyDeviceToDevice, nullptr) == cudaSuccess);
    });
    // A copy moves each element's bytes twice.
    const auto share = [&](double time, size_t moved) {
      return 100 * copy / time * moved / (2 * width);
    };
    std::printf(" copy %7.3f  read %7.3f (%3.0f%%)  write %7.3f (%3.0f%%)  add %7.3f (%3.0f%%)\n",
                copy, read, share(read, width), write, share(write, 2 * width), add,
                share(add, width + 2 * sum_width));
  }
}

}  // namespace gradcoord::gpu_check
