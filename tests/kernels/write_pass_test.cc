#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "kernels/backend_test.h"

namespace gradcoord::test {
namespace {

using kernels::ScaleTask;

Factor RandomFactor(Random& random, int exponent) {
  return {std::abs(random.Double(1023, 1023)), exponent};
}

// An exponent that takes `value` to somewhere in the target type, or a little outside it.
int ExponentToward(Random& random, double value, DType target) {
  const auto [fraction_bits, max_exponent] = PrecisionOf(target);
  const int lowest = -max_exponent - fraction_bits;
  const int wanted[] = {random.Between(lowest, max_exponent), random.Between(lowest, -max_exponent),
                        max_exponent};
  return wanted[random.Between(0, 2)] - (value == 0 ? 0 : std::ilogb(value));
}

// The nearest value of a 16-bit type, ties to even, by the host's own rounding.
double RoundTo(DType dtype, double value) {
  if (value == 0) return value;
  const auto [fraction_bits, max_exponent] = PrecisionOf(dtype);
  const int unit = std::max(std::ilogb(value), 1 - max_exponent) - fraction_bits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -unit)), unit);
  return std::abs(rounded) < std::ldexp(2.0, max_exponent) ? rounded : value * INFINITY;
}

// The factor's own rounding may use up one of the two ulp that a caller is promised.
TEST_P(BackendTest, ScaleByAnyFactorIsWithinOneUlpOfTheProduct) {
  for (const ScaleCase types : AllScaleCases()) {
    for (int trial = 0; trial < 40; ++trial) {
      const int high = trial % 8 == 0 ? 0 : random().Between(0, TopField(types.source) - 1);
      const Patterns elements =
          RandomElements(random(), types.source, 37, std::max(high - 3, 0), high);
      const Factor factor = RandomFactor(
          random(), ExponentToward(random(), Decode(types.source, elements[0]), types.target));
      const Patterns products = ScaleOne(backend(), memory(), types, elements, factor);
      for (size_t i = 0; i < elements.size(); ++i) {
        ASSERT_TRUE(WithinUlps(Decode(types.target, products[i]),
                               Decode(types.source, elements[i]) * ToRational(factor),
                               types.target == DType::kFloat64 ? 1 : 0.501,
                               PrecisionOf(types.target)))
            << types << " by 2^" << factor.exponent;
      }
    }
  }
}

TEST_P(BackendTest, ScaleOfEverySixteenBitValueRoundsToNearestEven) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Patterns elements = AllFiniteValues(dtype);
    // Short mantissas make ties, among normal and subnormal results and at the edge of overflow.
    for (const Factor factor : {Factor{1.5, 0}, Factor{1.25, -5}}) {
      const Patterns products =
          ScaleOne(backend(), memory(), {dtype, dtype, false}, elements, factor);
      for (size_t i = 0; i < elements.size(); ++i) {
        const double exact =
            Decode(dtype, elements[i]) * std::ldexp(factor.mantissa, factor.exponent);
        ASSERT_EQ(std::bit_cast<uint64_t>(Decode(dtype, products[i])),
                  std::bit_cast<uint64_t>(RoundTo(dtype, exact)))
            << DTypeName(dtype) << " " << elements[i] << " to " << products[i];
      }
    }
  }
}

TEST_P(BackendTest, ScaleOfEverySixteenBitValueByOneIntoABufferWidensItExactly) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Patterns elements = AllFiniteValues(dtype);
    const Patterns wide =
        ScaleOne(backend(), memory(), {dtype, DType::kFloat32, true}, elements, {});
    for (size_t i = 0; i < elements.size(); ++i) {
      ASSERT_EQ(wide[i], std::bit_cast<uint32_t>(static_cast<float>(Decode(dtype, elements[i]))));
    }
  }
}

TEST_P(BackendTest, ScaleAtAnyLengthAlignmentAndThreadCountGivesTheReferenceBits) {
  const BackendSpec& spec = ReferenceBackend();
  const auto reference = spec.make(1);
  const auto threaded = GetParam().make(3);
  for (const ScaleCase types : AllScaleCases()) {
    for (size_t trial = 0; trial < 72; ++trial) {
      const size_t count = trial < 68 ? trial : random().Between(1000, 5000);
      const Patterns elements = VariedElements(random(), types.source, count);
      // Around the exponents at which a factor stops being a float32 or a float64.
      const int exponents[] = {0, -10, 10, -126, 127, -1022, 1023};
      const Factor factor =
          RandomFactor(random(), exponents[random().Between(0, 6)] + random().Between(-2, 2));
      const Patterns products = ScaleOne(trial % 2 == 0 ? backend() : *threaded, memory(), types,
                                         elements, factor, trial * 7 % 64, random().Between(0, 70));
      ASSERT_EQ(products, ScaleOne(*reference, *spec.memory, types, elements, factor))
          << count << " of " << types << " by 2^" << factor.exponent;
    }
  }
}

TEST_P(BackendTest, ScaleByTheExtremeFactorsGivesZeroOrInfinityAndKeepsSignsAndZeros) {
  const double below_two = std::nextafter(2.0, 0.0);
  for (const ScaleCase types : AllScaleCases()) {
    const uint64_t largest = Pattern(types.source, TopField(types.source), 0) - 1;
    const uint64_t infinity = Pattern(types.target, TopField(types.target), 0);
    Patterns elements;
    Patterns zeros;
    Patterns infinities;
    for (int i = 0; i < 72; ++i) {
      const uint64_t sign = i % 2 * SignBit(types.target);
      elements.push_back(Patterns{0, 1, largest}[i % 3] | i % 2 * SignBit(types.source));
      zeros.push_back(sign);
      infinities.push_back(sign | (i % 3 == 0 ? 0 : infinity));
    }
    const auto scale = [&](int exponent) {
      return ScaleOne(backend(), memory(), types, elements, {below_two, exponent});
    };
    EXPECT_EQ(scale(-Factor::kMaxExponent), zeros) << types;
    EXPECT_EQ(scale(Factor::kMaxExponent), infinities) << types;
    // In float32 this mantissa rounds to 2, and infinity times zero would be NaN.
    EXPECT_EQ(scale(127)[0], 0U) << types;
  }
}

TEST_P(BackendTest, ScaleByZeroGivesPositiveZeros) {
  for (const ScaleCase types : AllScaleCases()) {
    const Patterns elements = VariedElements(random(), types.source, 301);
    EXPECT_EQ(ScaleOne(backend(), memory(), types, elements, {0, 0}, 3, 5), Patterns(301, 0));
  }
}

TEST_P(BackendTest, ScaleInPlaceByOneWritesOnlyThePadding) {
  const auto threaded = GetParam().make(3);
  for (const DType dtype : kDTypes) {
    // A multiplication would quieten these signalling NaNs.
    const Patterns elements(301, Pattern(dtype, TopField(dtype), 1));
    for (const size_t padding : {0, 1, 3000}) {
      EXPECT_EQ(ScaleOne(*threaded, memory(), {dtype, dtype, false}, elements, {}, 1, padding),
                elements);
    }
  }
}

TEST_P(BackendTest, ScaleOfManyTasksWritesEachOnce) {
  std::vector<Tensor> tensors;
  std::vector<Patterns> halved;
  std::vector<ScaleTask> tasks;
  for (int i = 0; i < 200; ++i) {
    const DType dtype = kDTypes[i % 4];
    const size_t count = i % 7 == 0 ? 0 : random().Between(1, i % 50 == 1 ? 9000 : 100);
    Patterns elements = RandomElements(random(), dtype, count + i % 3, 5, 25);
    tensors.emplace_back(memory(), dtype, elements, i % 64);
    tasks.push_back({tensors.back().First(count), tensors.back().view()});
    if (count == 0) tasks.back().source.data = nullptr;
    for (size_t j = 0; j < elements.size(); ++j) {
      elements[j] = j < count ? elements[j] - Pattern(dtype, 1, 0) : 0;
    }
    halved.push_back(elements);
  }
  ASSERT_FALSE(GetParam().make(4)->Scale(tasks, {1, -1}));
  for (size_t i = 0; i < tensors.size(); ++i) ASSERT_EQ(tensors[i].Read(), halved[i]) << i;
  EXPECT_FALSE(backend().Scale({}, {1, -1}));
}

TEST_P(BackendTest, ScaleWithABadTaskIsRefusedBeforeAnythingIsWritten) {
  const Patterns elements{0x3f800000, 0x40000000, 0x40400000};
  const Tensor good(memory(), DType::kFloat32, elements);
  const Tensor source(memory(), DType::kFloat32, elements);
  const Tensor narrow(memory(), DType::kFloat16, {1, 2, 3});
  const auto refusal = [&](const ScaleTask& bad, Factor factor = {1, 1}) {
    const std::vector<ScaleTask> tasks{{good.view(), good.view()}, bad};
    const Error error = backend().Scale(tasks, factor).value();
    EXPECT_EQ(error.kind, ErrorKind::kArgument);
    EXPECT_EQ(good.Read(), elements);
    return error.message;
  };
  EXPECT_EQ(refusal({source.view(), source.First(2)}),
            "the target of tensor 1 has 2 elements; expected 3");
  EXPECT_EQ(refusal({source.view(), narrow.view()}),
            "the target of tensor 1 is float16; it must be float32 or float64");
  TensorView shifted = source.First(2);
  shifted.data = static_cast<float*>(shifted.data) + 1;
  EXPECT_EQ(refusal({source.First(2), shifted}),
            "the target of tensor 1 overlaps its source without being the same elements");
  TensorView elsewhere = source.view();
  elsewhere.device.type =
      elsewhere.device.type == DeviceType::kCpu ? DeviceType::kCuda : DeviceType::kCpu;
  EXPECT_TRUE(refusal({elsewhere, source.view()}).starts_with("tensor 1 is on "));
  EXPECT_TRUE(refusal({source.view(), elsewhere}).starts_with("the target of tensor 1 is on "));
  const ScaleTask fine{source.view(), source.view()};
  EXPECT_TRUE(refusal(fine, {0.5, 0}).starts_with("the factor is 0.5 * 2^0;"));
  EXPECT_TRUE(refusal(fine, {std::nan(""), 0}).starts_with("the factor is nan * 2^0;"));
  EXPECT_TRUE(refusal(fine, {1, 2201}).starts_with("the factor is 1 * 2^2201;"));
}

}  // namespace
}  // namespace gradcoord::test
