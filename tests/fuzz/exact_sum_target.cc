#include "gradcoord/core/check.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/proto/convert.h"
#include "input.h"
#include "support/rational.h"
#include "targets.h"

namespace gradcoord::fuzz {
namespace {

using test::Rational;

v1::ExactSum ReadSum(Input& input) {
  v1::ExactSum sum;
  if (input.OneIn(8)) {
    if (!sum.ParseFromString(input.Bytes(64))) sum.Clear();
    return sum;
  }
  sum.set_negative(input.OneIn(2));
  // Limb 17 holds the smallest float64, 34 holds 1, and 49 the largest.
  const uint32_t near = input.Pick<uint32_t>({0, 15, 32, 47, 66, ~uint32_t{0} - 3});
  sum.set_first_limb(input.OneIn(4) ? input.Below(80) : near + input.Below(4));
  for (int i = input.Below(input.OneIn(8) ? 72 : 4); i > 0; --i) sum.add_limbs(input.Word());
  if (input.OneIn(16)) sum.set_first_limb(69 - sum.limbs_size());
  return sum;
}

// As values.proto defines it, times 2^2176.
mpz_class IntegerOf(const v1::ExactSum& sum) {
  mpz_class integer = 0;
  for (int i = sum.limbs_size() - 1; i >= 0; --i) integer = (integer << 64) + sum.limbs(i);
  integer <<= mp_bitcnt_t{64} * sum.first_limb();
  return sum.negative() ? -integer : integer;
}

Rational ValueOf(const mpz_class& integer) { return test::Scaled(integer, -2176); }

void CheckTotal(const ExactSum& total, const mpz_class& integer, Reached& reached) {
  v1::ExactSum encoded;
  proto::Encode(total, encoded);
  GRADCOORD_CHECK(IntegerOf(encoded) == integer);
  GRADCOORD_CHECK(total.IsNegative() == (integer < 0) && total.IsZero() == (integer == 0));
  GRADCOORD_CHECK(total.ToDouble() == test::Nearest(ValueOf(integer)));
  GRADCOORD_CHECK(sketch::Residue(total) == mpz_fdiv_ui(integer.get_mpz_t(), sketch::kPrime));
  if (integer < 0) reached.insert("negative");
  if (std::isinf(total.ToDouble())) reached.insert("overflow");
  if (std::fpclassify(total.ToDouble()) == FP_SUBNORMAL) reached.insert("subnormal");
  if (encoded.first_limb() + encoded.limbs_size() > 69) reached.insert("carry past the last limb");
}

}  // namespace

void FuzzExactSum(std::span<const uint8_t> bytes, Reached& reached) {
  Input input(bytes);
  std::vector<CopiedSum> terms(1 + input.Below(3));
  for (CopiedSum& term : terms) term.copies = input.Pick<uint32_t>({1, 2, 3, 7, 65535, 65536});
  std::vector<mpz_class> integers(terms.size());
  for (int count = 1 + input.Below(32); count > 0 && !input.empty(); --count) {
    const int term = input.Below(static_cast<int>(terms.size()));
    const v1::ExactSum sum = ReadSum(input);
    const bool in_range = uint64_t{sum.first_limb()} + sum.limbs_size() <= 69;
    GRADCOORD_CHECK(proto::AddTo(sum, terms[term].sum) == in_range);
    if (in_range) integers[term] += IntegerOf(sum);
    reached.insert(in_range ? "added" : "refused");
  }

  Rational squares = 0;
  for (size_t i = 0; i < terms.size(); ++i) {
    CheckTotal(terms[i].sum, integers[i], reached);
    squares += abs(ValueOf(integers[i])) / terms[i].copies;
  }
  const WideFloat quotients = SumOfQuotients(terms);
  GRADCOORD_CHECK(quotients.ToDouble() == test::Nearest(squares));
  GRADCOORD_CHECK(test::WithinUlps(quotients.Sqrt().ToDouble(), test::Sqrt(squares), 2));
}

}  // namespace gradcoord::fuzz
