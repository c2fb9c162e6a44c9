#include <cmath>
#include <new>
#include <vector>

#include "gradcoord/kernels/projections.h"
#include "kernels/backend_test.h"
#include "kernels/plain_sketches.h"

namespace gradcoord::test {
namespace {

using sketch::Projection;

// Adds the elements to one total twice, with different weights.
testing::AssertionResult ProjectsRightly(kernels::Backend& backend, const Memory& memory,
                                         DType dtype, const Patterns& elements, uint64_t first,
                                         size_t misalignment) {
  const Tensor tensor(memory, dtype, elements, misalignment);
  const auto storage = memory.Allocate(sizeof(Projection));
  auto* total = new (storage.get()) Projection;
  PlainProjection expected;
  for (const double weight : {0.3, 2.0}) {
    EXPECT_FALSE(backend.Project(tensor.view(), first, weight, total));
    for (size_t i = 0; i < elements.size(); ++i)
      expected.Add(Decode(dtype, elements[i]), first + i, weight);
  }
  if (tensor.Read() == elements && expected.Matches(*total)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << elements.size() << " of " << DTypeName(dtype) << " from "
                                     << first << " at +" << misalignment;
}

TEST_P(BackendTest, ProjectionIsItsDefinitionAtAnyPositionAddressAndThreadCount) {
  const auto threaded = GetParam().make(3);
  for (const DType dtype : kDTypes) {
    const int one = PrecisionOf(dtype).max_exponent;
    for (int trial = 0; trial < 100; ++trial) {
      const size_t size =
          trial % 10 == 9 ? random().Between(5000, 30000) : random().Between(0, 200);
      // Some positions wrap around.
      const uint64_t first = trial < 70   ? trial
                             : trial < 85 ? 0 - random().Bits() % 100
                                          : random().Bits();
      ASSERT_TRUE(ProjectsRightly(trial % 3 == 0 ? *threaded : backend(), memory(), dtype,
                                  RandomElements(random(), dtype, size, one - 5, one + 5), first,
                                  random().Between(0, 63)));
    }
  }
}

TEST_P(BackendTest, ProjectionCarriesNanAndInfinityToTheirOwnBuckets) {
  for (const DType dtype : kDTypes) {
    const int one = PrecisionOf(dtype).max_exponent;
    for (const size_t index : {0, 150, 299}) {
      for (const uint64_t fraction : {0, 1}) {
        Patterns elements = RandomElements(random(), dtype, 300, one, one);
        elements[index] = Pattern(dtype, TopField(dtype), fraction);
        ASSERT_TRUE(ProjectsRightly(backend(), memory(), dtype, elements, 7, 0));
      }
    }
  }
}

TEST_P(BackendTest, ProjectionHoldsTheLargestAndSmallestOfNarrowTypes) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    for (const int field : {0, TopField(dtype) - 1}) {
      ASSERT_TRUE(ProjectsRightly(backend(), memory(), dtype,
                                  RandomElements(random(), dtype, 300, field, field), 0, 0));
    }
  }
}

// The sums' squared norm over the tensor's is chi-squared with 16 degrees, over 16.
TEST(Projections, SumsEstimateTheNormWhateverThePattern) {
  kernels::Backends backends(1);
  constexpr size_t kSlots = 200;
  kernels::Projections projections(backends, kSlots);
  std::vector<Projection> totals(kSlots);
  // A square wave of each period, or if it is negative one column of a matrix that wide.
  for (const int period : {1, 2, 32, 128, 2048, -16, -32}) {
    std::vector<float> values(4096);
    for (int i = 0; i < std::ssize(values); ++i) {
      const float wave = i % period * 2 < period ? 1 : -1;
      values[i] = period > 0 ? wave : static_cast<float>(i % period == 5);
    }
    for (size_t i = 0; i < kSlots; ++i)
      ASSERT_FALSE(projections.Add(i, ViewOf(values), i << 12, 1));
    ASSERT_FALSE(projections.Take(totals));
    double variance = 0;
    for (const Projection& total : totals) {
      double squares = 0;
      for (const double sum : total.sums) squares += sum * sum;
      variance += std::pow(std::sqrt(squares / total.squares) - 1, 2) / kSlots;
    }
    EXPECT_NEAR(std::sqrt(variance), 0.18, 0.04) << period;
  }
}

TEST(Projections, SlotsAddUpApartAndStartAgainAfterTake) {
  kernels::Backends backends(1);
  kernels::Projections projections(backends, 3);
  std::vector<float> values{1, 2, 3};
  std::vector<Projection> totals(3);
  for (int round = 0; round < 2; ++round) {
    std::vector<PlainProjection> expected(3);
    for (const size_t slot : {0, 2, 2}) {
      ASSERT_FALSE(projections.Add(slot, ViewOf(values), slot + round, -0.5));
      for (size_t i = 0; i < 3; ++i) expected[slot].Add(values[i], slot + round + i, -0.5);
    }
    ASSERT_FALSE(projections.Add(1, {}, 0, 1));
    ASSERT_FALSE(projections.Take(totals));
    for (size_t slot = 0; slot < 3; ++slot)
      EXPECT_TRUE(expected[slot].Matches(totals[slot])) << slot;
  }
}

TEST(Projections, BadArgumentsAreRefused) {
  kernels::Backends backends(1);
  kernels::Projections projections(backends, 2);
  EXPECT_EQ(projections.Add(2, {}, 0, 1).value().message, "there is no slot 2 among 2 projections");
  EXPECT_EQ(projections.Add(0, {nullptr, 4}, 0, 1).value().message,
            "the tensor has a null pointer");
  EXPECT_EQ(projections.Add(0, {nullptr, -1}, 0, 1).value().message,
            "the tensor has a negative size, -1");
  EXPECT_EQ(projections.Take({}).value().message, "2 projections came with room for 0");
}

}  // namespace
}  // namespace gradcoord::test
