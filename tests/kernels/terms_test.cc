#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kernels/backend_test.h"
#include "kernels/unusual_mode.h"

namespace gradcoord::test {
namespace {

using kernels::TermStats;

constexpr DType kWide[] = {DType::kFloat32, DType::kFloat64};

struct Array {
  DType dtype;
  Patterns elements;
};

using Flags = std::vector<uint8_t>;

struct Terms {
  Array values;
  std::optional<Array> normalizers;
  std::optional<Flags> valid;
};

struct Expected {
  Rational finite;
  double nonfinite = 0;
  int64_t count = 0;
  bool bad = false;
};

Expected SumPlainly(const Array& array, const std::optional<Flags>& valid) {
  Expected expected;
  std::map<int, mpz_class> by_exponent;  // Far quicker than a rational for each element.
  for (size_t i = 0; i < array.elements.size(); ++i) {
    if (valid && (*valid)[i] == 0) continue;
    const double value = Decode(array.dtype, array.elements[i]);
    ++expected.count;
    expected.bad |= value < 0 || !std::isfinite(value);
    if (std::isfinite(value)) {
      int exponent = 0;
      const auto significand = static_cast<int64_t>(std::frexp(value, &exponent) * 0x1p53);
      by_exponent[exponent] += significand;
    } else {
      expected.nonfinite += value;
    }
  }
  for (const auto& [exponent, sum] : by_exponent) expected.finite += Scaled(sum, exponent - 53);
  return expected;
}

// Stats that hold an earlier call's results, none of which may survive.
TermStats UsedStats() {
  TermStats stats{.count = 7, .bad_normalizer = true};
  stats.values.Add(3);
  stats.values.Add(std::nan(""));
  stats.normalizers.Add(5);
  return stats;
}

// Calls the back end under an unusual floating-point mode, which must change nothing.
TermStats Sum(kernels::Backend& backend, const Memory& memory, const Terms& terms,
              size_t misalignment = 0) {
  const Tensor values(memory, terms.values.dtype, terms.values.elements, misalignment);
  LossTerms view{values.view()};
  std::optional<Tensor> normalizers;
  if (terms.normalizers) {
    normalizers.emplace(memory, terms.normalizers->dtype, terms.normalizers->elements,
                        misalignment * 3 % 64);
    view.normalizers = normalizers->view();
  }
  const auto flags = memory.Allocate(misalignment + values.view().size);
  if (terms.valid) {
    auto* data = reinterpret_cast<uint8_t*>(flags.get()) + misalignment;
    std::copy(terms.valid->begin(), terms.valid->end(), data);
    view.valid = MaskView{data, values.view().size, memory.device()};
  }
  TermStats stats = UsedStats();
  const UnusualMode mode(kRoundings[misalignment % 4]);
  EXPECT_FALSE(backend.SumTerms(view, stats));
  return stats;
}

testing::AssertionResult SumsExactly(kernels::Backend& backend, const Memory& memory,
                                     const Terms& terms, size_t misalignment = 0) {
  const TermStats stats = Sum(backend, memory, terms, misalignment);
  const Expected values = SumPlainly(terms.values, terms.valid);
  const Expected normalizers =
      terms.normalizers ? SumPlainly(*terms.normalizers, terms.valid) : Expected{values.count};
  const auto wrong = [&](const char* field) {
    return testing::AssertionFailure() << field << " is wrong for " << terms.values.elements.size()
                                       << " of " << DTypeName(terms.values.dtype);
  };
  if (ToRational(stats.values.finite) != values.finite) return wrong("values.finite");
  if (std::isnan(values.nonfinite) ? !std::isnan(stats.values.nonfinite)
                                   : stats.values.nonfinite != values.nonfinite) {
    return wrong("values.nonfinite");
  }
  if (ToRational(stats.normalizers) != normalizers.finite) return wrong("normalizers");
  if (stats.count != values.count) return wrong("count");
  if (stats.bad_normalizer != normalizers.bad) return wrong("bad_normalizer");
  return testing::AssertionSuccess();
}

Array Positive(Random& random, DType dtype, size_t count) {
  const int bias = PrecisionOf(dtype).max_exponent;
  Array array{dtype, RandomElements(random, dtype, count, bias - 8, bias + 3)};
  for (uint64_t& element : array.elements) element &= ~SignBit(dtype);
  return array;
}

// Masks out a third of the positions, and puts NaN there.
void MaskSome(Random& random, Terms& terms) {
  Flags& valid = terms.valid.emplace(terms.values.elements.size());
  for (size_t i = 0; i < valid.size(); ++i) {
    valid[i] = random.OneIn(3) ? 0 : 1 << random.Between(0, 7);
    if (valid[i] != 0) continue;
    terms.values.elements[i] = ~uint64_t{0};
    if (terms.normalizers) terms.normalizers->elements[i] = ~uint64_t{0};
  }
}

TEST_P(BackendTest, SumTermsWithNanAtAnInvalidPositionLeavesItOut) {
  const Terms terms{{DType::kFloat32, {0x40800000, 0x7fc00000, 0x40c00000}},       // 4, NaN, 6.
                    Array{DType::kFloat32, {0x3f800000, 0xbf800000, 0x40400000}},  // 1, -1, 3.
                    Flags{1, 0, 255}};
  const TermStats stats = Sum(backend(), memory(), terms);
  EXPECT_EQ(stats.values.ToDouble(), 10);
  EXPECT_EQ(stats.normalizers.ToDouble(), 4);
  EXPECT_EQ(stats.count, 2);
  EXPECT_FALSE(stats.bad_normalizer);
}

TEST_P(BackendTest, SumTermsAtAnyLengthAndAlignmentIsExact) {
  std::vector<size_t> counts{511, 512, 513, 1023, 1025, 2047, 2048, 2049, 4097};
  for (size_t count = 0; count < 100; ++count) counts.push_back(count);
  for (const size_t count : counts) {
    for (const DType dtype : kWide) {
      Terms terms{Positive(random(), dtype, count)};
      if (!random().OneIn(3)) {
        terms.normalizers = Positive(random(), kWide[random().Between(0, 1)], count);
      }
      ASSERT_TRUE(SumsExactly(backend(), memory(), terms, count * 7 % 64));
      MaskSome(random(), terms);
      ASSERT_TRUE(SumsExactly(backend(), memory(), terms, count * 7 % 64));
      terms.valid = Flags(count, 0);
      ASSERT_TRUE(SumsExactly(backend(), memory(), terms));
    }
  }
}

TEST_P(BackendTest, SumTermsOfAnyExponentSpreadIsExact) {
  for (const DType dtype : kWide) {
    const int top = TopField(dtype) - 1;
    std::vector<Patterns> inputs{
        RandomElements(random(), dtype, 3000, 0, 0), RandomElements(random(), dtype, 3000, 0, top),
        RandomElements(random(), dtype, 3000, top, top),
        RandomElements(random(), dtype, 3000, top / 16, top - top / 16), Patterns(3000, 1)};
    for (int trial = 0; trial < 6; ++trial) inputs.push_back(VariedElements(random(), dtype, 9000));
    for (size_t i = 0; i < inputs.size(); ++i) {
      Terms terms{{dtype, inputs[i]}, Array{dtype, inputs[i]}};
      if (i % 2 == 1) MaskSome(random(), terms);
      ASSERT_TRUE(SumsExactly(backend(), memory(), terms, i)) << "input " << i;
    }
  }
}

// The fullest that an accumulator gets, with one last bit to lose, at each width of a block.
TEST_P(BackendTest, SumTermsOfLargestSignificandsBesideATinyOneKeepsEveryBit) {
  for (const DType dtype : kWide) {
    const int high = PrecisionOf(dtype).max_exponent + 100;
    for (int spread = 0; spread < 170; ++spread) {
      const uint64_t sign = random().OneIn(2) ? SignBit(dtype) : 0;
      Patterns elements(2048, Pattern(dtype, high, ~uint64_t{0}) | sign);
      elements[random().Between(0, 2047)] = Pattern(dtype, high - spread, 1);
      ASSERT_TRUE(SumsExactly(backend(), memory(), {{dtype, elements}})) << spread;
    }
  }
}

TEST_P(BackendTest, SumTermsWithOneUnusualElementAnywhereReportsItOnlyIfValid) {
  for (const DType dtype : kWide) {
    const uint64_t sign = SignBit(dtype);
    const uint64_t one = Pattern(dtype, PrecisionOf(dtype).max_exponent, 0);
    const uint64_t infinity = Pattern(dtype, TopField(dtype), 0);
    for (const uint64_t unusual :
         {sign, sign | 1, sign | one, infinity, sign | infinity, infinity + 1}) {
      for (size_t position = 0; position < 70; position += 3) {
        Terms terms{Positive(random(), dtype, 70)};
        terms.values.elements[position] = unusual;
        terms.normalizers = terms.values;
        ASSERT_TRUE(SumsExactly(backend(), memory(), terms, position % 64)) << unusual;
        ASSERT_EQ(Sum(backend(), memory(), terms).bad_normalizer, unusual != sign) << unusual;
        terms.valid.emplace(70, 1)[position] = 0;
        ASSERT_TRUE(SumsExactly(backend(), memory(), terms)) << unusual;
      }
    }
  }
}

TEST_P(BackendTest, SumTermsOfOppositeInfinitiesFarApartIsNan) {
  for (const DType dtype : kWide) {
    Terms terms{Positive(random(), dtype, 5000)};
    terms.values.elements[1] = Pattern(dtype, TopField(dtype), 0);
    terms.values.elements[4500] = terms.values.elements[1] | SignBit(dtype);
    EXPECT_TRUE(SumsExactly(backend(), memory(), terms));
    EXPECT_TRUE(std::isnan(Sum(backend(), memory(), terms).values.ToDouble()));
  }
}

TEST_P(BackendTest, SumTermsWithABadViewIsRefusedAndKeepsTheStats) {
  const Tensor good(memory(), DType::kFloat32, {1, 2, 3});
  const Tensor narrow(memory(), DType::kFloat16, {1, 2, 3});
  const auto refusal = [&](const LossTerms& terms) {
    TermStats stats = UsedStats();
    const Error error = backend().SumTerms(terms, stats).value();
    EXPECT_EQ(error.kind, ErrorKind::kArgument);
    EXPECT_EQ(stats.count, 7);
    EXPECT_EQ(stats.values.finite.ToDouble(), 3);
    return error.message;
  };
  const auto with_mask = [&](const MaskView& mask) { return refusal({good.view(), {}, mask}); };
  const auto* flags = static_cast<const uint8_t*>(good.view().data);
  const Device device = memory().device();
  EXPECT_EQ(refusal({narrow.view()}), "`values` is float16; it must be float32 or float64");
  EXPECT_EQ(refusal({{nullptr, -1, DType::kFloat32, device}}), "`values` has a negative size, -1");
  EXPECT_EQ(refusal({good.view(), narrow.view()}),
            "`normalizers` is float16; it must be float32 or float64");
  EXPECT_EQ(refusal({good.view(), good.First(2)}), "`normalizers` has 2 elements; expected 3");
  EXPECT_EQ(with_mask({flags, 4, device}), "`valid` has 4 elements; expected 3");
  EXPECT_EQ(with_mask({nullptr, 3, device}), "`valid` has a null pointer");
  const Device elsewhere{device.type == DeviceType::kCpu ? DeviceType::kCuda : DeviceType::kCpu};
  EXPECT_TRUE(with_mask({flags, 3, elsewhere}).starts_with("`valid` is on "));
}

}  // namespace
}  // namespace gradcoord::test
