#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "kernels/backend_test.h"

namespace gradcoord::test {
namespace {

using kernels::TensorStats;

TEST_P(BackendTest, MeasureOfThreeAndMinusFourGivesTwentyFive) {
  const Tensor tensor(memory(), DType::kFloat16, {0x4200, 0xc400});
  const TensorStats stats = MeasureOne(backend(), tensor.view());
  EXPECT_EQ(stats.maximum, 4);
  EXPECT_EQ(stats.squares.ToDouble(), 25);
}

TEST_P(BackendTest, MeasureOfVariedElementsIsExact) {
  for (const DType dtype : kDTypes) {
    for (int trial = 0; trial < 6; ++trial) {
      const Patterns elements = VariedElements(random(), dtype, random().Between(1, 12000));
      ASSERT_TRUE(MeasuresExactly(dtype, elements, random().Between(0, 63)));
    }
  }
}

TEST_P(BackendTest, MeasureAtAnyLengthAndAlignmentReadsOnlyTheView) {
  for (const DType dtype : kDTypes) {
    const int bias = PrecisionOf(dtype).max_exponent;
    for (size_t count = 0; count < 140; ++count) {
      const Patterns elements = RandomElements(random(), dtype, count, bias - 8, bias);
      ASSERT_TRUE(MeasuresExactly(dtype, elements, count * 7 % 64));
    }
    for (const size_t count : {511, 512, 513, 1023, 1025, 2047, 2048, 2049, 4097}) {
      ASSERT_TRUE(MeasuresExactly(dtype, RandomElements(random(), dtype, count, 1, 20), 1));
    }
  }
}

TEST_P(BackendTest, MeasureOfEachSixteenBitValueIsExact) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    Patterns elements(1 << 16);
    for (size_t i = 0; i < elements.size(); ++i) elements[i] = i;
    const Tensor all(memory(), dtype, elements);
    std::vector<TensorView> views(256, all.First(1));
    std::vector<TensorStats> stats(views.size());
    for (size_t first = 0; first < elements.size(); first += views.size()) {
      for (size_t i = 0; i < views.size(); ++i) {
        views[i].data = static_cast<uint16_t*>(all.view().data) + first + i;
      }
      ASSERT_FALSE(backend().Measure(views, stats));
      for (size_t i = 0; i < views.size(); ++i) {
        const double value = std::abs(Decode(dtype, first + i));
        ASSERT_TRUE(std::isnan(value) ? std::isnan(stats[i].maximum) : stats[i].maximum == value)
            << DTypeName(dtype) << " " << first + i;
        ASSERT_EQ(stats[i].squares.ToDouble(), std::isfinite(value) ? value * value : 0);
      }
    }
    EXPECT_TRUE(MeasuresExactly(dtype, AllFiniteValues(dtype)));
  }
}

// Equal large elements fill an accumulator fastest, and their rounding errors all pull one way. A
// few odd small ones then need its very last bit.
TEST_P(BackendTest, MeasureOfFullAccumulatorsKeepsTheLowestBitAtEverySpread) {
  constexpr size_t kCount = 2048;
  for (const DType dtype : kDTypes) {
    const int high = std::min(TopField(dtype) - 1, PrecisionOf(dtype).max_exponent + 127);
    for (int spread = 0; spread <= std::min(high, 254); spread += spread < 72 ? 1 : 13) {
      for (const uint64_t fraction : {FractionMask(dtype), random().Bits(), random().Bits()}) {
        const uint64_t large =
            Pattern(dtype, high - (fraction % 2 == 0 ? spread / 2 : 0), fraction);
        const uint64_t top = Pattern(dtype, high, fraction);
        const uint64_t small = Pattern(dtype, high - spread, random().Bits() | 1);
        Patterns elements(kCount, large);
        elements[1] = top;
        elements[random().Between(2, kCount - 1)] = small;
        const Tensor tensor(memory(), dtype, elements);
        ASSERT_EQ(ToRational(MeasureOne(backend(), tensor.view()).squares),
                  SumOfSquares(dtype, {large}) * (kCount - 2) + SumOfSquares(dtype, {top, small}))
            << DTypeName(dtype) << " over " << spread << " exponents";
      }
    }
  }
}

TEST_P(BackendTest, MeasureAtEveryMagnitudeIsExact) {
  for (const DType dtype : kDTypes) {
    for (int high = 0; high < TopField(dtype); ++high) {
      const int low = std::max(high - random().Between(0, 40), 0);
      ASSERT_TRUE(MeasuresExactly(dtype, RandomElements(random(), dtype, 12, low, high))) << high;
    }
  }
}

TEST_P(BackendTest, MeasureAcrossZerosAndJumpsInMagnitudeIsExact) {
  for (const DType dtype : kDTypes) {
    const int bias = PrecisionOf(dtype).max_exponent;
    Patterns elements;
    for (const int field : {bias, -1, bias + 14, bias - 14, -1, -1, 1, bias, 2 * bias, bias}) {
      const Patterns run =
          field < 0 ? Patterns(2048) : RandomElements(random(), dtype, 2048, field - 1, field);
      elements.insert(elements.end(), run.begin(), run.end());
    }
    elements.resize(45000, Pattern(dtype, bias, 1));
    EXPECT_TRUE(MeasuresExactly(dtype, elements));
  }
}

TEST_P(BackendTest, MeasureOfTheWholeRangeWithSubnormalsIsExact) {
  for (const DType dtype : kDTypes) {
    Patterns elements = RandomElements(random(), dtype, 5000, 0, TopField(dtype) - 1);
    elements[3] = 1;
    elements[4] = Pattern(dtype, TopField(dtype) - 1, FractionMask(dtype));
    EXPECT_TRUE(MeasuresExactly(dtype, elements));
    EXPECT_TRUE(MeasuresExactly(dtype, RandomElements(random(), dtype, 3000, 0, 0)));
  }
}

TEST_P(BackendTest, MeasureOfManyLargestValuesDoesNotOverflow) {
  constexpr size_t kCount = 140000;
  for (const DType dtype : kDTypes) {
    const uint64_t largest = Pattern(dtype, TopField(dtype) - 1, FractionMask(dtype));
    const Tensor tensor(memory(), dtype, Patterns(kCount, largest));
    EXPECT_EQ(ToRational(MeasureOne(backend(), tensor.view()).squares),
              SumOfSquares(dtype, {largest}) * kCount);
  }
}

TEST_P(BackendTest, MeasureWithNanOrInfinityAnywhereReportsItAndNoSum) {
  constexpr int kCount = 4200;
  const auto threaded = GetParam().make(3);
  for (const DType dtype : kDTypes) {
    const Patterns finite = VariedElements(random(), dtype, kCount);
    const uint64_t infinity = Pattern(dtype, TopField(dtype), 0);
    for (const int position : {0, 1, 7, 8, 31, 32, 1023, 2047, 2048, 4191, 4192, kCount - 1}) {
      SCOPED_TRACE(testing::Message() << DTypeName(dtype) << " at " << position);
      kernels::Backend& chosen = position % 2 == 0 ? backend() : *threaded;
      Patterns elements = finite;
      elements[position] = infinity | (random().Bits() & SignBit(dtype));
      TensorStats stats = MeasureOne(chosen, Tensor(memory(), dtype, elements).view());
      EXPECT_EQ(stats.maximum, std::numeric_limits<double>::infinity());
      EXPECT_TRUE(stats.squares.IsZero());

      // NaN wins over infinity, before it or after, and loses its sign and payload.
      elements[(position + random().Between(1, kCount - 1)) % kCount] = elements[position];
      elements[position] |= random().OneIn(2) ? 1 : FractionMask(dtype);
      stats = MeasureOne(chosen, Tensor(memory(), dtype, elements).view());
      EXPECT_EQ(std::bit_cast<uint64_t>(stats.maximum), 0x7ff8000000000000U);
      EXPECT_TRUE(stats.squares.IsZero());
    }
  }
}

TEST_P(BackendTest, MeasureOfManyTensorsOverwritesEachResultWithItsOwn) {
  std::vector<Tensor> tensors;
  std::vector<TensorView> views;
  for (int i = 0; i < 300; ++i) {
    const DType dtype = kDTypes[i % 4];
    const int count = i % 7 == 0 ? 0 : random().Between(1, i % 100 == 1 ? 9000 : 100);
    tensors.emplace_back(memory(), dtype, VariedElements(random(), dtype, count), i % 64);
    views.push_back(tensors.back().view());
    if (count == 0) views.back().data = nullptr;
  }
  std::vector<TensorStats> stats(views.size());
  for (TensorStats& stale : stats) {
    stale.maximum = std::nan("");
    stale.squares.Add(7.0);
  }
  ASSERT_FALSE(GetParam().make(4)->Measure(views, stats));
  for (size_t i = 0; i < views.size(); ++i) {
    const Patterns elements = tensors[i].Read();
    ASSERT_EQ(stats[i].maximum, LargestMagnitude(views[i].dtype, elements)) << i;
    ASSERT_EQ(ToRational(stats[i].squares), SumOfSquares(views[i].dtype, elements)) << i;
  }
  EXPECT_FALSE(backend().Measure({}, {}));
}

TEST_P(BackendTest, MeasureOfABadViewIsRefusedAndChangesNoResult) {
  const Tensor tensor(memory(), DType::kFloat32, {1, 2, 3});
  const auto refusal = [&](const TensorView& bad, size_t results = 2) {
    std::vector<TensorStats> stats(results, {.maximum = 7});
    const Error error = backend().Measure(std::vector{tensor.view(), bad}, stats).value();
    EXPECT_EQ(error.kind, ErrorKind::kArgument);
    EXPECT_EQ(stats[0].maximum, 7);
    return error.message;
  };
  TensorView bad = tensor.view();
  bad.size = -3;
  EXPECT_EQ(refusal(bad), "tensor 1 has a negative size, -3");
  bad = tensor.view();
  bad.data = nullptr;
  EXPECT_EQ(refusal(bad), "tensor 1 has a null pointer");
  bad = tensor.view();
  bad.device = {bad.device.type == DeviceType::kCpu ? DeviceType::kCuda : DeviceType::kCpu, 2};
  EXPECT_TRUE(refusal(bad).starts_with("tensor 1 is on " + DeviceName(bad.device) + "; expected "));
  EXPECT_EQ(refusal(tensor.view(), 1), "2 tensors came with room for 1 results");
}

}  // namespace
}  // namespace gradcoord::test
