// The promise as a user meets it: the kernels' sums, merged and rounded by core.

#include <algorithm>
#include <bit>
#include <vector>

#include "gradcoord/core/step.h"
#include "kernels/backend_test.h"

namespace gradcoord::test {
namespace {

constexpr int kTrials = 25;

struct Partition {
  DType dtype;
  Patterns elements;
};

// Partitions of like magnitudes, so that each of them matters to the norm.
std::vector<Partition> RandomModel(Random& random) {
  std::vector<Partition> model;
  const bool only_float64 = random.OneIn(4);
  const int exponent = only_float64 ? random.Between(-1030, 1023) : random.Between(-30, 15);
  for (int left = random.Between(1, 5); left > 0; --left) {
    const DType dtype = only_float64 ? DType::kFloat64 : kDTypes[random.Between(0, 3)];
    const int high = std::max(PrecisionOf(dtype).max_exponent + exponent, 0);
    const int low = std::max(high - random.Between(0, 60), 0);
    model.push_back({dtype, RandomElements(random, dtype, random.Between(0, 2500), low, high)});
  }
  return model;
}

struct Shards {
  std::vector<Tensor> tensors;
  std::vector<uint32_t> replicas;
};

// Each partition gets a number of copies, and each copy is cut in its own way.
Shards RandomShards(Random& random, const Memory& memory, const std::vector<Partition>& model) {
  Shards shards;
  for (const auto& [dtype, elements] : model) {
    const int replicas = random.Between(1, 7);
    for (int copy = 0; copy < replicas; ++copy) {
      auto begin = elements.begin();
      for (int left = random.Between(1, 5); left > 0; --left) {
        const int rest = static_cast<int>(elements.end() - begin);
        const auto end = begin + (left == 1 ? rest : random.Between(0, rest));
        shards.tensors.emplace_back(memory, dtype, Patterns(begin, end), random.Between(0, 63));
        shards.replicas.push_back(replicas);
        begin = end;
      }
    }
  }
  return shards;
}

Shards WholeShards(const Memory& memory, const std::vector<Partition>& model) {
  Shards shards;
  for (const auto& [dtype, elements] : model) shards.tensors.emplace_back(memory, dtype, elements);
  shards.replicas.assign(model.size(), 1);
  return shards;
}

StepResult Resolve(kernels::Backend& backend, const Shards& shards, const StepSettings& settings) {
  std::vector<TensorView> views(shards.tensors.size());
  for (size_t i = 0; i < views.size(); ++i) views[i] = shards.tensors[i].view();
  std::vector<kernels::TensorStats> stats(views.size());
  EXPECT_FALSE(backend.Measure(views, stats));
  GradientTotals totals;
  for (size_t i = 0; i < views.size(); ++i) {
    totals.SquaresFor(shards.replicas[i]).Add(stats[i].squares);
    totals.maximum = Maximum(totals.maximum, stats[i].maximum);
  }
  return ResolveStep(totals, nullptr, settings);
}

Rational ExactNorm(const std::vector<Partition>& model) {
  Rational squares;
  for (const auto& [dtype, elements] : model) squares += SumOfSquares(dtype, elements);
  return Sqrt(squares);
}

TEST_P(BackendTest, NormUnderAnyShardingReplicasAndThreadsIsWithinTwoUlpWithTheSameBits) {
  const BackendSpec& reference = ReferenceBackend();
  for (int trial = 0; trial < kTrials; ++trial) {
    SCOPED_TRACE(testing::Message() << "trial " << trial);
    const std::vector<Partition> model = RandomModel(random());
    const StepResult whole = Resolve(*reference.make(1), WholeShards(*reference.memory, model), {});
    ASSERT_TRUE(WithinUlps(whole.norm, ExactNorm(model), 2));
    for (const int threads : {1, random().Between(2, 8)}) {
      const StepResult sharded =
          Resolve(*GetParam().make(threads), RandomShards(random(), memory(), model), {});
      ASSERT_EQ(std::bit_cast<uint64_t>(sharded.norm), std::bit_cast<uint64_t>(whole.norm));
      ASSERT_EQ(sharded.maximum, whole.maximum);
      ASSERT_EQ(sharded.factor, whole.factor);
    }
  }
}

TEST_P(BackendTest, ClipToAnyLimitLeavesEachElementWithinTwoUlpOfItsTrueValue) {
  int clipped = 0;
  for (int trial = 0; trial < 4 * kTrials; ++trial) {
    const DType dtype = kDTypes[trial % 4];
    const int high = random().Between(0, TopField(dtype) - 1);
    const Patterns elements = RandomElements(random(), dtype, 40, std::max(high - 4, 0), high);
    const int limit_field = random().Between(0, TopField(dtype) - 1);
    const double limit = Decode(dtype, Pattern(dtype, limit_field, random().Bits() | 1));
    const std::vector<Partition> model{{dtype, elements}};
    const StepResult result =
        Resolve(backend(), WholeShards(memory(), model), {.max_norm = limit, .epsilon = 0});
    clipped += result.clipped ? 1 : 0;

    const Rational coefficient = std::min<Rational>(1, limit / ExactNorm(model));
    const Patterns products =
        ScaleOne(backend(), memory(), {dtype, dtype, false}, elements, result.factor);
    for (size_t i = 0; i < elements.size(); ++i) {
      ASSERT_TRUE(WithinUlps(Decode(dtype, products[i]), Decode(dtype, elements[i]) * coefficient,
                             2, PrecisionOf(dtype)))
          << "trial " << trial;
    }
  }
  EXPECT_GT(clipped, kTrials);
}

}  // namespace
}  // namespace gradcoord::test
