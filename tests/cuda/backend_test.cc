// Runs the contract on the emulated GPUs, and tests what only the CUDA back end has.

#include "kernels/backend_test.h"

#include <string>
#include <thread>
#include <vector>

#include "cuda/gpu_tensor.h"
#include "cuda/launch.h"
#include "cuda/runtime.h"
#include "emulation.h"
#include "gradcoord/kernels/projections.h"
#include "kernels/plain_sketches.h"

namespace gradcoord::test {
namespace {

using emulation::Counts;
using emulation::TakeCounts;
using kernels::AddTask;
using kernels::ScaleTask;
using kernels::TensorStats;
using Floats = std::vector<float>;

class ManagedMemory final : public Memory {
 public:
  Device device() const override { return {DeviceType::kCuda}; }
  std::shared_ptr<std::byte> Allocate(size_t bytes) const override {
    void* data = nullptr;
    EXPECT_EQ(cudaMallocManaged(&data, bytes), cudaSuccess);
    return {static_cast<std::byte*>(data), cudaFree};
  }
  void Synchronize() const override { EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess); }
};

// Where a test asks for threads, a launch gets so many blocks.
INSTANTIATE_TEST_SUITE_P(Cuda, BackendTest,
                         testing::Values(BackendSpec{
                             "emulated", [](int threads) { return Gpu({.max_blocks = threads}); },
                             std::make_shared<ManagedMemory>()}),
                         testing::PrintToStringParamName());

std::string Message(const std::optional<Error>& error) { return error ? error->message : "none"; }

TEST_P(BackendTest, TensorThatEndsBesideTheEdgeOfATileIsCoveredFromAnyStart) {
  const auto reference = ReferenceBackend().make(1);
  for (const DType dtype : kDTypes) {
    const size_t width = ElementBytes(dtype);
    const size_t tile = kernels::cuda::ReadKernel(dtype).tile_elements;
    ASSERT_EQ(tile % kernels::cuda::WriteKernel(dtype, dtype, {1, 1}).tile_elements, 0U);
    for (size_t lead = 0; lead < 16 / width; ++lead) {
      for (const size_t end : {tile - 1, tile, tile + 1}) {
        const Patterns elements = RandomElements(random(), dtype, end - lead, 10, 20);
        ASSERT_TRUE(MeasuresExactly(dtype, elements, lead * width));
        const ScaleCase types{dtype, dtype, false};
        ASSERT_EQ(ScaleOne(backend(), memory(), types, elements, {1, 1}, lead * width),
                  ScaleOne(*reference, Memory(), types, elements, {1, 1}));
      }
    }
  }
}

// Launches only the last tile of a tensor, of which no more exists.
TEST(CudaBackend, KernelsReachElementsPastTwoToThe32) {
  namespace cuda = kernels::cuda;
  constexpr int64_t kSkipped = int64_t{1} << 33;
  const GpuFloats tail({1, 2, 3, 4, 5});
  auto* const start = static_cast<std::byte*>(tail.view().data) - kSkipped * sizeof(float);
  const ManagedMemory memory;
  const auto table = memory.Allocate(sizeof(cuda::Task));
  const auto run = [&](cuda::Kernel kernel, std::byte* target) {
    const auto* task = new (table.get()) cuda::Task{.source = start,
                                                    .target = target,
                                                    .size = kSkipped + 5,
                                                    .extent = kSkipped + 5,
                                                    .first_tile = -kSkipped / kernel.tile_elements,
                                                    .end_tile = 1};
    cuda::Launch launch{task, 1, 1, {1, 1}};
    void* arguments[] = {&launch};
    ASSERT_EQ(cudaLaunchKernel<void(cuda::Launch)>(
                  kernel.function, dim3(1), dim3(cuda::kBlockThreads), arguments, 0, nullptr),
              cudaSuccess);
    memory.Synchronize();
  };
  run(cuda::WriteKernel(DType::kFloat32, DType::kFloat32, {1, 1}), start);
  EXPECT_EQ(Download(tail.view()), (Floats{2, 4, 6, 8, 10}));
  const GpuFloats record(Floats(64));
  run(cuda::ReadKernel(DType::kFloat32), static_cast<std::byte*>(record.view().data));
  double maximum = 0;
  Require(
      Gpu()->CopyToHost({record.view().data, 1, DType::kFloat64, {DeviceType::kCuda}}, &maximum));
  EXPECT_EQ(maximum, 10);
}

TEST(CudaBackend, StepOverManyTensorsTakesTwoLaunchesOneReadbackAndNoAllocation) {
  constexpr size_t kTensors = 500;
  const GpuFloats all(Floats(3 * kTensors, 8));
  std::vector<TensorView> views(kTensors, all.view());
  std::vector<ScaleTask> tasks;
  for (size_t i = 0; i < kTensors; ++i) {
    views[i].data = static_cast<float*>(views[i].data) + 3 * i;
    views[i].size = 3;
    tasks.push_back({views[i], views[i]});
  }
  std::vector<TensorStats> stats(kTensors);
  const auto gpu = Gpu();
  for (int step = 0; step < 6; ++step) {
    TakeCounts();
    ASSERT_FALSE(gpu->Measure(views, stats));
    ASSERT_FALSE(gpu->Scale(tasks, {1, -1}));
    const Counts counts = TakeCounts();
    EXPECT_EQ(counts.allocations > 0, step == 0);
    EXPECT_EQ(counts.launches, 2);
    EXPECT_EQ(counts.readbacks, 1);
    EXPECT_EQ(counts.readback_bytes, 192 * kTensors);
    EXPECT_EQ(counts.waits, 1);
    EXPECT_EQ(stats.back().maximum, 8.0 / (1 << step));
  }
}

TEST(CudaBackend, PassesQueuedFasterThanTheyRunKeepTheirOwnTables) {
  const GpuFloats ones(Floats(5, 1));
  const std::vector<GpuFloats> sums = [] {
    std::vector<GpuFloats> made;
    made.reserve(11);
    for (int i = 0; i < 11; ++i) made.emplace_back(Floats(5, static_cast<float>(i)));
    return made;
  }();
  const auto gpu = Gpu();
  for (const GpuFloats& sum : sums) {
    ASSERT_FALSE(gpu->Add(std::vector<AddTask>{{ones.view(), sum.view()}}));
  }
  for (int i = 0; i < 11; ++i) EXPECT_EQ(Download(sums[i].view()), Floats(5, i + 1));
}

TEST(CudaBackend, TensorsOfSeveralDevicesAndStreamsRunEachOnItsOwn) {
  const std::vector<GpuFloats> tensors{GpuFloats(Floats(9, 1), 1, NewStream(1)),
                                       GpuFloats(Floats(9, 2), 0, NewStream(0)),
                                       GpuFloats(Floats(9, 3), 1), GpuFloats(Floats(9, 4), 0)};
  std::vector<TensorView> views;
  std::vector<ScaleTask> tasks;
  for (const GpuFloats& tensor : tensors) {
    views.push_back(tensor.view());
    tasks.push_back({tensor.view(), tensor.view()});
  }
  const auto gpu = Gpu();
  std::vector<TensorStats> stats(views.size());
  ASSERT_FALSE(gpu->Scale(tasks, {1, 1}));
  ASSERT_FALSE(gpu->Measure(views, stats));
  for (int i = 1; i <= 4; ++i) EXPECT_EQ(stats[i - 1].squares.ToDouble(), 36 * i * i);
  int device = -1;
  ASSERT_EQ(cudaGetDevice(&device), cudaSuccess);
  EXPECT_EQ(device, 0);
}

TEST(CudaBackend, ThreadThatChoseNoDeviceGetsNoContextOnCardZero) {
  emulation::ForgetContexts();
  std::thread([] {
    EXPECT_EQ(Download(GpuFloats(Floats(4, 1), 1).view()), Floats(4, 1));
    int device = -1;
    EXPECT_EQ(cudaGetDevice(&device), cudaSuccess);
    EXPECT_EQ(device, 0);
  }).join();
  for (const int device : {0, 1}) {
    bool has_context = false;
    ASSERT_FALSE(kernels::cuda::HasContext(device, has_context));
    EXPECT_EQ(has_context, device == 1);
  }
}

TEST(CudaBackend, ThreadThatChoseADeviceKeepsIt) {
  std::thread([] {
    ASSERT_EQ(cudaSetDevice(1), cudaSuccess);
    EXPECT_EQ(Download(GpuFloats(Floats(4, 1), 0).view()), Floats(4, 1));
    int device = -1;
    EXPECT_EQ(cudaGetDevice(&device), cudaSuccess);
    EXPECT_EQ(device, 1);
  }).join();
}

TEST(CudaBackend, StreamThatIsCapturingAGraphIsRefusedBeforeAnythingIsQueued) {
  const GpuFloats plain(Floats(4, 1));
  auto* const stream = NewStream(0);
  const GpuFloats captured(Floats(4, 1), 0, stream);
  const std::vector<ScaleTask> tasks{{plain.view(), plain.view()},
                                     {captured.view(), captured.view()}};
  const auto gpu = Gpu();
  TensorStats stats;
  kernels::TermStats terms;
  Floats host(4);
  emulation::SetCapturing(stream, true);
  for (const auto& error :
       {gpu->Scale(tasks, {1, 1}), gpu->Add(std::vector<AddTask>{{captured.view(), plain.view()}}),
        gpu->Measure({&captured.view(), 1}, {&stats, 1}), gpu->SumTerms({captured.view()}, terms),
        gpu->CopyToHost(captured.view(), host.data())}) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "is capturing a CUDA graph", Message(error));
  }
  emulation::SetCapturing(stream, false);
  ASSERT_FALSE(gpu->Scale(tasks, {1, 1}));
  EXPECT_EQ(Download(plain.view()), Floats(4, 2));
  EXPECT_EQ(Download(captured.view()), Floats(4, 2));
}

TEST(CudaBackend, SourceOnAnotherStreamIsReadAfterItsEarlierWorkAndBeforeItsLater) {
  for (const bool source_first : {false, true}) {
    const GpuFloats source(Floats(4, 1), 0, NewStream(0));
    const GpuFloats target(Floats(4, 10), 0, NewStream(0));
    const std::vector<ScaleTask> doubling{{source.view(), source.view()}};
    const auto gpu = Gpu();
    ASSERT_FALSE(gpu->Scale(doubling, {1, 1}));
    ASSERT_FALSE(gpu->Add(std::vector<AddTask>{{source.view(), target.view()}}));
    ASSERT_FALSE(gpu->Scale(doubling, {1, 1}));
    if (source_first) Download(source.view());
    EXPECT_EQ(Download(target.view()), Floats(4, 12));
  }
}

TEST(CudaBackend, TensorsOnAMissingOrAnotherDeviceAreRefusedBeforeAnythingIsWritten) {
  const GpuFloats here(Floats(4, 1));
  const GpuFloats there(Floats(4, 1), 1);
  TensorView nowhere = there.view();
  nowhere.device.index = 2;
  const auto gpu = Gpu();
  const std::vector<ScaleTask> tasks{{here.view(), here.view()}, {nowhere, nowhere}};
  EXPECT_EQ(Message(gpu->Scale(tasks, {1, 1})),
            "cannot use a GPU: there is no cuda:2; this process sees 2 cards");
  EXPECT_EQ(Message(gpu->Add(std::vector<AddTask>{{there.view(), here.view()}})),
            "the target of tensor 0 is on cuda:0; expected cuda:1");
  kernels::TermStats stats;
  EXPECT_EQ(Message(gpu->SumTerms({here.view(), there.view()}, stats)),
            "`normalizers` is on cuda:1; expected cuda:0");
  const GpuFloats later(Floats(4, 1), 0, NewStream(0));
  EXPECT_EQ(Message(gpu->SumTerms({here.view(), later.view()}, stats)),
            "the arrays must share one stream");
  EXPECT_EQ(Download(here.view()), Floats(4, 1));
}

TEST(CudaBackend, FailureOfAnyRuntimeCallIsReportedAndTheNextCallWorks) {
  const GpuFloats source(Floats(4, 3), 1, NewStream(1));
  const GpuFloats target(Floats(4, 0), 1);
  const std::vector<AddTask> copy{{source.view(), target.view(), true}};
  TensorStats stats;
  Floats copied(4);
  const auto work = [&](kernels::CudaBackend& gpu) {
    std::optional<Error> error = gpu.Add(copy);
    if (!error) error = gpu.Measure({&target.view(), 1}, {&stats, 1});
    if (!error) error = gpu.CopyToHost(target.view(), copied.data());
    return error;
  };
  ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
  const auto first = Gpu();
  TakeCounts();
  ASSERT_FALSE(work(*first));
  const int calls = TakeCounts().calls;
  for (int passing = 0; passing < calls; ++passing) {
    const auto gpu = Gpu();
    emulation::FailAfter(passing, cudaErrorLaunchFailure);
    ASSERT_PRED_FORMAT2(testing::IsSubstring, " failed on cuda:", Message(work(*gpu))) << passing;
    ASSERT_EQ(cudaGetLastError(), cudaSuccess) << passing;
    ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
    stats = {};
    ASSERT_FALSE(work(*gpu)) << passing;
    ASSERT_EQ(stats.squares.ToDouble(), 36);
  }
  EXPECT_EQ(copied, Floats(4, 3));
}

TEST(CudaProjections, AddIsOneLaunchAndTakeGathersEveryDeviceAndStream) {
  Floats values{1, 2, 3, 4, 5};
  const std::vector<GpuFloats> tensors{GpuFloats(values, 0, NewStream(0)),
                                       GpuFloats(values, 1, NewStream(1)),
                                       GpuFloats(values, 0, NewStream(0)), GpuFloats(values, 0)};
  std::vector<TensorView> views{ViewOf(values)};
  for (const GpuFloats& tensor : tensors) views.push_back(tensor.view());
  kernels::Backends backends(1);
  kernels::Projections projections(backends, 2);
  std::vector<sketch::Projection> totals(2);
  for (int step = 0; step < 3; ++step) {
    std::vector<PlainProjection> expected(2);
    TakeCounts();
    for (size_t i = 0; i < views.size(); ++i) {
      ASSERT_FALSE(projections.Add(i % 2, views[i], i + step, 1.0 + i));
      for (size_t j = 0; j < values.size(); ++j)
        expected[i % 2].Add(values[j], i + step + j, 1.0 + i);
    }
    const Counts counts = TakeCounts();
    EXPECT_EQ(counts.launches, 4);
    EXPECT_EQ(counts.allocations, step == 0 ? 2 : 0);
    EXPECT_EQ(counts.waits > 0, step == 0);
    ASSERT_FALSE(projections.Take(totals));
    EXPECT_EQ(TakeCounts().readbacks, 2);
    for (size_t slot = 0; slot < 2; ++slot) EXPECT_TRUE(expected[slot].Matches(totals[slot]));
  }
  ASSERT_FALSE(projections.Take(totals));
  EXPECT_EQ(TakeCounts().calls, 0);
  EXPECT_EQ(totals[0].squares, 0);
}

TEST(CudaProjections, TakeWaitsForThePerThreadStreamOfAnotherThread) {
  const GpuFloats tensor({3, 4}, 0, cudaStreamPerThread);
  kernels::Backends backends(1);
  kernels::Projections projections(backends, 1);
  std::thread([&] { EXPECT_FALSE(projections.Add(0, tensor.view(), 0, 1)); }).join();
  sketch::Projection total;
  ASSERT_FALSE(projections.Take({&total, 1}));
  EXPECT_EQ(total.squares, 25);
}

TEST(CudaProjections, StreamThatIsCapturingAGraphIsRefusedBeforeAnythingIsAllocatedOrQueued) {
  auto* const stream = NewStream(0);
  const GpuFloats tensor({3, 4}, 0, stream);
  kernels::Backends backends(1);
  kernels::Projections projections(backends, 1);
  for (int call = 0; call < 2; ++call) {
    emulation::SetCapturing(stream, true);
    TakeCounts();
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "is capturing a CUDA graph",
                        Message(projections.Add(0, tensor.view(), 0, 1)));
    const Counts counts = TakeCounts();
    EXPECT_EQ(counts.allocations + counts.launches, 0);
    emulation::SetCapturing(stream, false);
    ASSERT_FALSE(projections.Add(0, tensor.view(), 0, 1));
  }
}

TEST(CudaProjections, FailureOfAnyRuntimeCallIsReportedAndLeavesNothingAfterTake) {
  const GpuFloats tensor({3, 4}, 1, NewStream(1));
  kernels::Backends backends(1);
  ASSERT_FALSE(backends.OpenGpu());
  sketch::Projection total;
  const auto work = [&](kernels::Projections& projections) {
    const auto added = projections.Add(0, tensor.view(), 0, 1);
    const auto taken = projections.Take({&total, 1});
    return added ? added : taken;
  };
  ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
  kernels::Projections first(backends, 1);
  TakeCounts();
  ASSERT_FALSE(work(first));
  const int calls = TakeCounts().calls;
  for (int passing = 0; passing < calls; ++passing) {
    kernels::Projections projections(backends, 1);
    emulation::FailAfter(passing, cudaErrorLaunchFailure);
    ASSERT_PRED_FORMAT2(testing::IsSubstring, " failed on cuda:", Message(work(projections)))
        << passing;
    ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
    ASSERT_FALSE(work(projections)) << passing;
    ASSERT_EQ(total.squares, 25) << passing;
  }
}

TEST(CudaBackend, MakingOneWithNoDriverOrNoCardSaysWhich) {
  std::unique_ptr<kernels::CudaBackend> backend;
  emulation::FailAfter(0, cudaErrorInsufficientDriver);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "cannot use a GPU: this machine has no NVIDIA driver",
                      Message(kernels::MakeCudaBackend(backend)));
  emulation::FailAfter(0, cudaErrorNoDevice);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "CUDA_VISIBLE_DEVICES",
                      Message(kernels::MakeCudaBackend(backend)));
  EXPECT_EQ(backend, nullptr);
}

TEST(EmulationDeathTest, HostThatTouchesDeviceMemoryFaults) {
  const GpuFloats tensor(Floats(4, 1));
  EXPECT_DEATH(*static_cast<volatile float*>(tensor.view().data) = 2, "");
}

}  // namespace
}  // namespace gradcoord::test
