#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "core/random.h"
#include "gradcoord/kernels/backend.h"
#include "kernels/tensor.h"

namespace gradcoord::test {

// A back end that must meet the contract. To run every test body on another, link
// kernels_contract and instantiate BackendTest with it, as cpu_backend_test.cc does.
struct BackendSpec {
  std::string name;
  // With several threads, it should split even small inputs among them.
  std::function<std::unique_ptr<kernels::Backend>(int threads)> make;
  std::shared_ptr<const Memory> memory = std::make_shared<Memory>();

  friend std::ostream& operator<<(std::ostream& out, const BackendSpec& spec) {
    return out << spec.name;
  }
};

// The portable CPU passes on one thread, whose bits every back end must reproduce.
const BackendSpec& ReferenceBackend();

// Finite elements of either sign, with exponent fields in the given range.
Patterns RandomElements(Random& random, DType dtype, size_t count, int low_field, int high_field);

// Runs of zeros, and of narrow and wide ranges of exponents anywhere in the type.
Patterns VariedElements(Random& random, DType dtype, size_t count);

// Every finite value of a 16-bit type.
Patterns AllFiniteValues(DType dtype);

kernels::TensorStats MeasureOne(kernels::Backend& backend, const TensorView& view);

// The types of a write pass, in place or into a separate buffer.
struct ScaleCase {
  DType source;
  DType target;
  bool separate;

  friend std::ostream& operator<<(std::ostream& out, const ScaleCase& c) {
    return out << DTypeName(c.source) << " to " << (c.separate ? DTypeName(c.target) : "itself");
  }
};
std::vector<ScaleCase> AllScaleCases();

// Runs the write pass on a copy of `elements`. Checks the guards, that the padding became zero and
// that a separate source is unchanged, and returns the products.
Patterns ScaleOne(kernels::Backend& backend, const Memory& memory, ScaleCase types,
                  const Patterns& elements, Factor factor, size_t misalignment = 0,
                  size_t padding = 0);

class BackendTest : public testing::TestWithParam<BackendSpec> {
 protected:
  const Memory& memory() const { return *GetParam().memory; }
  kernels::Backend& backend() { return *backend_; }
  Random& random() { return random_; }

  // Whether the read pass gives the exact maximum and sum of squares, and changes nothing.
  testing::AssertionResult MeasuresExactly(DType dtype, const Patterns& elements,
                                           size_t misalignment = 0);

 private:
  std::unique_ptr<kernels::Backend> backend_ = GetParam().make(1);
  Random random_;
};

}  // namespace gradcoord::test
