#include "kernels/backend_test.h"

#include <algorithm>

#include "gradcoord/kernels/backends.h"

namespace gradcoord::test {

const BackendSpec& ReferenceBackend() {
  static const BackendSpec spec{
      "reference", [](int) { return kernels::MakeCpuBackend({.instruction_set = "portable"}); }};
  return spec;
}

Patterns RandomElements(Random& random, DType dtype, size_t count, int low_field, int high_field) {
  Patterns elements(count);
  for (uint64_t& element : elements) {
    const int field = random.Between(low_field, high_field);
    element = Pattern(dtype, field, random.Bits());
    if (random.OneIn(2)) element |= SignBit(dtype);
  }
  return elements;
}

Patterns VariedElements(Random& random, DType dtype, size_t count) {
  Patterns elements;
  while (elements.size() < count) {
    const size_t length = std::min<size_t>(count - elements.size(), random.Between(1, 5000));
    const int high = random.Between(0, TopField(dtype) - 1);
    const int spread = random.Between(0, random.OneIn(4) ? TopField(dtype) : 30);
    Patterns run = RandomElements(random, dtype, length, std::max(high - spread, 0), high);
    const int zero_in = random.Between(1, 12);
    for (uint64_t& element : run) {
      if (random.OneIn(zero_in)) element &= SignBit(dtype);
    }
    elements.insert(elements.end(), run.begin(), run.end());
  }
  return elements;
}

Patterns AllFiniteValues(DType dtype) {
  Patterns elements;
  for (uint64_t magnitude = 0; magnitude < Pattern(dtype, TopField(dtype), 0); ++magnitude) {
    elements.push_back(magnitude);
    elements.push_back(magnitude | SignBit(dtype));
  }
  return elements;
}

kernels::TensorStats MeasureOne(kernels::Backend& backend, const TensorView& view) {
  kernels::TensorStats stats;
  EXPECT_FALSE(backend.Measure({&view, 1}, {&stats, 1}));
  return stats;
}

std::vector<ScaleCase> AllScaleCases() {
  std::vector<ScaleCase> cases;
  for (const DType dtype : kDTypes) {
    cases.push_back({dtype, dtype, false});
    cases.push_back({dtype, DType::kFloat32, true});
    cases.push_back({dtype, DType::kFloat64, true});
  }
  return cases;
}

Patterns ScaleOne(kernels::Backend& backend, const Memory& memory, ScaleCase types,
                  const Patterns& elements, Factor factor, size_t misalignment, size_t padding) {
  Patterns before = types.separate ? Patterns() : elements;
  before.resize(elements.size() + padding, Pattern(types.target, TopField(types.target), 1));
  const Tensor target(memory, types.target, before, misalignment);
  const Tensor source(memory, types.source, types.separate ? elements : Patterns(),
                      misalignment * 3 % 64);
  const kernels::ScaleTask task{types.separate ? source.view() : target.First(elements.size()),
                                target.view()};
  EXPECT_FALSE(backend.Scale({&task, 1}, factor));

  Patterns after = target.Read();
  EXPECT_EQ(Patterns(after.begin() + elements.size(), after.end()), Patterns(padding, 0)) << types;
  EXPECT_TRUE(!types.separate || source.Read() == elements) << types << " changed its source";
  after.resize(elements.size());
  return after;
}

testing::AssertionResult BackendTest::MeasuresExactly(DType dtype, const Patterns& elements,
                                                      size_t misalignment) {
  const Tensor tensor(memory(), dtype, elements, misalignment);
  const kernels::TensorStats stats = MeasureOne(backend(), tensor.view());
  auto failure = testing::AssertionFailure()
                 << elements.size() << " of " << DTypeName(dtype) << " at +" << misalignment;
  if (tensor.Read() != elements) return failure << " were changed";
  if (stats.maximum != LargestMagnitude(dtype, elements)) {
    return failure << " have the wrong maximum, " << stats.maximum;
  }
  const Rational error = ToRational(stats.squares) - SumOfSquares(dtype, elements);
  if (error != 0) return failure << " have a sum that is off by about 2^" << FloorLog2(error);
  return testing::AssertionSuccess();
}

}  // namespace gradcoord::test
