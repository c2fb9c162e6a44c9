// The reference worker's model, on the emulated GPUs.

#include "model/model.h"

#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <vector>

#include "cublas_library.h"
#include "emulation.h"
#include "model/random.h"

namespace gradcoord::trainer {
namespace {

// No two extents are equal, so a matrix that is read the wrong way round cannot pass.
constexpr ModelShape kTiny = {.context = 3, .width = 2, .hidden = 5};

using Batch = std::vector<std::string>;

struct Result {
  LossTotals loss;
  std::vector<float> gradient;
};

std::vector<float> RandomValues(ModelShape shape, double bound) {
  Random random(3, Purpose::kParameters, 0);
  std::vector<float> values(Model<float>(shape).size());
  for (float& value : values) value = random.Signed() * bound;
  return values;
}

absl::StatusOr<Result> Backpropagate(absl::StatusOr<std::shared_ptr<Processor<float>>> made,
                                     ModelShape shape, const std::vector<float>& values,
                                     const Batch& batch) {
  if (!made.ok()) return made.status();
  Processor<float>& processor = **made;
  Model<float> model(shape, *made);
  const Buffer<float> placed = processor.Allocate(values.size());
  const Buffer<float> gradient = processor.Allocate(values.size());
  processor.Write(values, placed.elements);
  const std::vector<std::string_view> documents(batch.begin(), batch.end());
  const LossTotals loss = model.Backpropagate(documents, placed.elements, gradient.elements);
  const absl::StatusOr<std::span<const float>> read = processor.Read(gradient.elements);
  if (!read.ok()) return read.status();
  return Result{loss, {read->begin(), read->end()}};
}

// Two blocks, of which the first ends inside a document.
Batch LongBatch() {
  std::string text;
  for (int i = 0; i < 456; ++i) text += static_cast<char>(128 + i * i % 127);
  return {"a", text.substr(0, 256), text.substr(0, 256), text.substr(256), text.substr(256)};
}

Batch ShortBatch() { return {"banana"}; }

void ExpectTheCpusResult(ModelShape shape, double bound, const Batch& batch) {
  const std::vector<float> values = RandomValues(shape, bound);
  const Result cpu = Backpropagate(MakeCpuProcessor<float>(), shape, values, batch).value();
  const Result gpu = Backpropagate(MakeGpuProcessor(1), shape, values, batch).value();
  EXPECT_NEAR(gpu.loss.sum.ToDouble() / cpu.loss.sum.ToDouble(), 1, 1e-6);
  EXPECT_EQ(gpu.loss.weight.ToDouble(), cpu.loss.weight.ToDouble());
  EXPECT_TRUE(gpu.loss.count == cpu.loss.count);
  const Model<float> model(shape);
  int64_t end = 0;
  for (const Shard& parameter : model.parameters()) {
    const int64_t begin = end;
    end += TotalElements(parameter);
    float largest = 0;
    for (int64_t i = begin; i < end; ++i) {
      largest = std::max(largest, std::abs(cpu.gradient[i]));
    }
    for (int64_t i = begin; i < end; ++i) {
      ASSERT_NEAR(gpu.gradient[i], cpu.gradient[i], 1e-5 * largest) << parameter.name << " " << i;
    }
  }
}

TEST(GpuModel, OverSeveralBlocksGivesTheCpusLossAndGradient) {
  ExpectTheCpusResult(kTiny, 1, LongBatch());
  ExpectTheCpusResult({}, 0.3, LongBatch());
}

TEST(GpuModel, WithLogitsWhoseExponentialsOverflowGivesTheCpusLoss) {
  std::vector<float> values = RandomValues(kTiny, 1);
  values.back() = 500;
  const Result cpu = Backpropagate(MakeCpuProcessor<float>(), kTiny, values, ShortBatch()).value();
  const Result gpu = Backpropagate(MakeGpuProcessor(0), kTiny, values, ShortBatch()).value();
  EXPECT_NEAR(gpu.loss.sum.ToDouble() / cpu.loss.sum.ToDouble(), 1, 1e-6);
}

TEST(GpuModel, WithANanParameterGivesANanLossAndGradient) {
  std::vector<float> values = RandomValues(kTiny, 1);
  values.back() = NAN;
  const Result gpu = Backpropagate(MakeGpuProcessor(0), kTiny, values, ShortBatch()).value();
  EXPECT_TRUE(std::isnan(gpu.loss.sum.ToDouble()));
  EXPECT_TRUE(std::isnan(gpu.gradient.back()));
}

TEST(GpuModel, FailureOfAnyCallIsReported) {
  const std::vector<float> values = RandomValues(kTiny, 1);
  // Counted before the processor is destroyed, when failures have nobody to go to.
  const auto run = [&](int& calls) {
    emulation::TakeCounts();
    const auto gpu = MakeGpuProcessor(0);
    if (!gpu.ok()) return gpu.status();
    const auto kept = (*gpu)->Allocate(values.size());
    const auto gradient = (*gpu)->Allocate(values.size());
    Model<float> model(kTiny, *gpu);
    (*gpu)->Write(values, kept.elements);
    model.Backpropagate(std::vector<std::string_view>{"banana"}, kept.elements, gradient.elements);
    absl::Status status = (*gpu)->Read(gradient.elements).status();
    calls = emulation::TakeCounts().calls;
    return status;
  };
  int calls = 0;
  ASSERT_TRUE(run(calls).ok());
  ASSERT_GT(calls, 40);
  for (int passed = 0, unused = 0; passed < calls; ++passed) {
    emulation::FailAfter(passed, cudaErrorLaunchFailure);
    const std::string message{run(unused).message()};
    EXPECT_NE(message.find("an emulated failure"), std::string::npos) << passed << " " << message;
  }
}

TEST(GpuProcessor, TakesTheCardOfItsLocalRankModuloTheirNumber) {
  for (const int local_rank : {0, 1, 2, 5}) {
    EXPECT_EQ(MakeGpuProcessor(local_rank).value()->place().device,
              (Device{DeviceType::kCuda, local_rank % emulation::kDevices}));
  }
}

TEST(GpuProcessor, CublasThatIsMissingOrIncompleteIsNamed) {
  const std::string missing{cuda::LoadCublas("libcublas.so.absent").status().message()};
  EXPECT_NE(missing.find("cuBLAS cannot be loaded: libcublas.so.absent"), std::string::npos);
  const std::string incomplete{cuda::LoadCublas("libm.so.6").status().message()};
  EXPECT_NE(incomplete.find("cublasCreate_v2"), std::string::npos);
}

}  // namespace
}  // namespace gradcoord::trainer
