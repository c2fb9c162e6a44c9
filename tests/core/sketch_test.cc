#include "gradcoord/core/sketch.h"

#include <gtest/gtest.h>

#include <vector>

#include "core/random.h"
#include "support/rational.h"

namespace gradcoord::test {
namespace {

uint64_t ModuloPrime(const mpz_class& value) {
  return mpz_fdiv_ui(value.get_mpz_t(), sketch::kPrime);
}

TEST(Sketch, ModulusIsPrime) {
  EXPECT_NE(mpz_probab_prime_p(mpz_class(sketch::kPrime).get_mpz_t(), 30), 0);
}

TEST(Sketch, ArithmeticAtTheEdgesAndBetweenAgreesWithIntegers) {
  Random random;
  std::vector<uint64_t> values{0, 1, 58, 59, 60, sketch::kPrime - 2, sketch::kPrime - 1};
  for (int i = 0; i < 40; ++i) values.push_back(random.Bits() % sketch::kPrime);
  for (const uint64_t a : values) {
    ASSERT_EQ(sketch::Negate(a), ModuloPrime(-mpz_class(a)));
    for (const uint64_t b : values) {
      ASSERT_EQ(sketch::Add(a, b), ModuloPrime(mpz_class(a) + b));
      ASSERT_EQ(sketch::Multiply(a, b), ModuloPrime(mpz_class(a) * b));
    }
  }
}

TEST(Sketch, ResidueOfAnySumIsThatOfItsFixedPointInteger) {
  Random random;
  EXPECT_EQ(sketch::Residue(ExactSum()), 0U);
  for (int trial = 0; trial < 300; ++trial) {
    ExactSum sum;
    sum.Add(random.Double());
    sum.Add(random.Double());
    if (trial % 2 == 0) sum.AddSquare(random.Double());
    ASSERT_EQ(sketch::Residue(sum),
              ModuloPrime(Scaled(ToRational(sum), -ExactSum::kLowestExponent).get_num()));
  }
}

}  // namespace
}  // namespace gradcoord::test
