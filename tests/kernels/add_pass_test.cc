#include <bit>
#include <cmath>
#include <string>
#include <vector>

#include "kernels/backend_test.h"
#include "kernels/unusual_mode.h"

namespace gradcoord::test {
namespace {

using kernels::AddTask;

constexpr DType kTargets[] = {DType::kFloat32, DType::kFloat64};

uint64_t Encode(DType dtype, double value) {
  if (dtype == DType::kFloat64) return std::bit_cast<uint64_t>(value);
  return std::bit_cast<uint32_t>(static_cast<float>(value));
}

// One task's tensors, and what plain arithmetic makes of them.
class Addition {
 public:
  Addition(const Memory& memory, DType source_type, const Patterns& source, DType target_type,
           const Patterns& target, bool overwrite, size_t misalignment = 0)
      : elements_(source),
        before_(target),
        source_(memory, source_type, source, misalignment * 3 % 64),
        target_(memory, target_type, target, misalignment),
        task_{source_.view(), target_.view(), overwrite} {}

  const AddTask& task() const { return task_; }

  testing::AssertionResult IsDone() const {
    const DType from = task_.source.dtype;
    const DType to = task_.target.dtype;
    if (source_.Read() != elements_) return testing::AssertionFailure() << "the source changed";
    const Patterns after = target_.Read();
    for (size_t i = 0; i < after.size(); ++i) {
      double sum = Decode(from, elements_[i]);
      if (!task_.overwrite) sum += Decode(to, before_[i]);
      if (std::isnan(sum) ? std::isnan(Decode(to, after[i])) : after[i] == Encode(to, sum)) {
        continue;
      }
      return testing::AssertionFailure()
             << DTypeName(from) << (task_.overwrite ? " over " : " into ") << DTypeName(to)
             << ": element " << i << " of " << after.size() << " is " << Decode(to, after[i])
             << ", not " << sum;
    }
    return testing::AssertionSuccess();
  }

  testing::AssertionResult IsDoneBy(kernels::Backend& backend) const {
    EXPECT_FALSE(backend.Add({&task_, 1}));
    return IsDone();
  }

 private:
  Patterns elements_;
  Patterns before_;
  Tensor source_;
  Tensor target_;
  AddTask task_;
};

// Close enough in size that sums round and cancel.
Patterns NearOne(Random& random, DType dtype, size_t count) {
  const int bias = PrecisionOf(dtype).max_exponent;
  return RandomElements(random, dtype, count, bias - 8, bias + 8);
}

// Zero, the ends of the subnormal and finite ranges, infinity and NaN, with both signs.
Patterns Extremes(DType dtype) {
  const uint64_t infinity = Pattern(dtype, TopField(dtype), 0);
  Patterns elements;
  for (const uint64_t magnitude : Patterns{0, 1, FractionMask(dtype), FractionMask(dtype) + 1,
                                           infinity - 1, infinity, infinity + 1}) {
    elements.push_back(magnitude);
    elements.push_back(magnitude | SignBit(dtype));
  }
  return elements;
}

TEST_P(BackendTest, AddAtAnyLengthAndAlignmentMatchesPlainArithmetic) {
  for (const DType from : kDTypes) {
    for (const DType to : kTargets) {
      for (size_t count = 0; count < 140; ++count) {
        const Addition addition(memory(), from, NearOne(random(), from, count), to,
                                NearOne(random(), to, count), count % 3 == 0, count * 7 % 64);
        ASSERT_TRUE(addition.IsDoneBy(backend()));
      }
    }
  }
}

TEST_P(BackendTest, AddOfEachSixteenBitValueCarriesItThrough) {
  Patterns all(1 << 16);
  for (size_t i = 0; i < all.size(); ++i) all[i] = i;
  for (const DType from : {DType::kFloat16, DType::kBFloat16}) {
    for (const DType to : kTargets) {
      const Patterns minus_zeros(all.size(), SignBit(to));
      EXPECT_TRUE(Addition(memory(), from, all, to, minus_zeros, false).IsDoneBy(backend()));
    }
  }
}

TEST_P(BackendTest, AddOfFloat64IntoFloat32RoundsOnlyTheSum) {
  // Rounded first, the source would make a tie, which goes down to 1.
  const Tensor source(memory(), DType::kFloat64,
                      Patterns(37, Encode(DType::kFloat64, 0x1p-24 + 0x1p-50)));
  const Tensor target(memory(), DType::kFloat32, Patterns(37, 0x3f800000));
  const AddTask task{source.view(), target.view()};
  ASSERT_FALSE(backend().Add({&task, 1}));
  EXPECT_EQ(target.Read(), Patterns(37, 0x3f800001));
}

TEST_P(BackendTest, AddOfExtremesUnderTheCallersFloatModeFollowsIeeeAndRestoresIt) {
  for (const int rounding : kRoundings) {
    const auto threaded = GetParam().make(rounding == FE_UPWARD ? 1 : 3);
    for (const DType from : kDTypes) {
      for (const DType to : kTargets) {
        Patterns source;
        Patterns target;
        for (const uint64_t element : Extremes(from)) {
          for (const uint64_t held : Extremes(to)) {
            source.push_back(element);
            target.push_back(held);
          }
        }
        for (const bool overwrite : {false, true}) {
          const Addition addition(memory(), from, source, to, target, overwrite);
          {
            const UnusualMode mode(rounding);
            ASSERT_FALSE(threaded->Add({&addition.task(), 1}));
          }
          ASSERT_TRUE(addition.IsDone());
        }
      }
    }
  }
}

TEST_P(BackendTest, AddOfManyTensorsOnAnyThreadCountAddsEachElementOnce) {
  for (const int threads : {1, 2, 5}) {
    std::vector<Addition> additions;
    std::vector<AddTask> tasks;
    for (size_t i = 0; i < 32; ++i) {
      const DType from = kDTypes[i % 4];
      const DType to = kTargets[i / 4 % 2];
      const size_t count = i % 7 == 0 ? 0 : random().Between(1, i % 3 == 0 ? 6000 : 100);
      additions.emplace_back(memory(), from, VariedElements(random(), from, count), to,
                             VariedElements(random(), to, count), i / 8 == 1, i);
      tasks.push_back(additions.back().task());
    }
    ASSERT_FALSE(GetParam().make(threads)->Add(tasks));
    for (const Addition& addition : additions) ASSERT_TRUE(addition.IsDone()) << threads;
  }
}

TensorView Part(const Tensor& floats, size_t begin, size_t count) {
  TensorView part = floats.First(count);
  part.data = static_cast<float*>(part.data) + begin;
  return part;
}

TEST_P(BackendTest, AddOfSharedSourcesIntoAdjacentOrEmptyTargetsIsAccepted) {
  constexpr uint64_t kOne = 0x3f800000;
  constexpr uint64_t kTwo = 0x40000000;
  const Tensor all(memory(), DType::kFloat32, Patterns(6, kOne));
  const std::vector<AddTask> tasks{{Part(all, 2, 2), Part(all, 4, 2)},
                                   {Part(all, 2, 2), Part(all, 0, 2)},
                                   {Part(all, 1, 0), Part(all, 5, 0)}};
  ASSERT_FALSE(backend().Add(tasks));
  ASSERT_FALSE(backend().Add({}));
  EXPECT_EQ(all.Read(), (Patterns{kTwo, kTwo, kOne, kOne, kTwo, kTwo}));
}

TEST_P(BackendTest, AddWithABadTaskIsRefusedBeforeAnythingIsWritten) {
  const Patterns elements(12, 0x3f800000);
  const Tensor all(memory(), DType::kFloat32, elements);
  const Tensor narrow(memory(), DType::kBFloat16, {1, 2});
  const auto refusal = [&](const TensorView& source, const TensorView& target) {
    const std::vector<AddTask> tasks{{Part(all, 1, 2), Part(all, 4, 2)}, {source, target}};
    const Error error = backend().Add(tasks).value();
    EXPECT_EQ(error.kind, ErrorKind::kArgument);
    EXPECT_EQ(all.Read(), elements);
    return error.message;
  };
  const TensorView source = Part(all, 7, 2);
  const TensorView target = Part(all, 9, 2);
  EXPECT_EQ(refusal(source, Part(all, 9, 3)), "the target of tensor 1 has 3 elements; expected 2");
  EXPECT_EQ(refusal(source, Part(all, 9, 1)), "the target of tensor 1 has 1 element; expected 2");
  EXPECT_EQ(refusal(source, narrow.view()),
            "the target of tensor 1 is bfloat16; it must be float32 or float64");
  EXPECT_EQ(refusal(target, target), "tensor 1 overlaps the target of tensor 1");
  EXPECT_EQ(refusal(Part(all, 5, 2), target), "tensor 1 overlaps the target of tensor 0");
  EXPECT_EQ(refusal(source, Part(all, 0, 2)), "tensor 0 overlaps the target of tensor 1");
  EXPECT_EQ(refusal(source, Part(all, 3, 2)), "the target of tensor 1 overlaps that of tensor 0");
  TensorView bad = source;
  bad.data = nullptr;
  EXPECT_EQ(refusal(bad, target), "tensor 1 has a null pointer");
  EXPECT_EQ(refusal(source, bad), "the target of tensor 1 has a null pointer");
}

}  // namespace
}  // namespace gradcoord::test
