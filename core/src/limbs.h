#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "gradcoord/core/wide_float.h"

namespace gradcoord {

// Rounds (limbs + a fraction, if `inexact`) * 2^exponent. Limbs are least significant first; an
// inexact value is at least 2^64.
inline WideFloat RoundLimbs(std::span<const uint64_t> limbs, int exponent, bool inexact) {
  while (!limbs.empty() && limbs.back() == 0) limbs = limbs.first(limbs.size() - 1);
  if (limbs.empty()) return {};
  if (limbs.size() == 1) return WideFloat::FromInteger(limbs[0], exponent);
  const auto below = limbs.first(limbs.size() - 2);
  inexact = inexact || std::any_of(below.begin(), below.end(), [](uint64_t l) { return l != 0; });
  return WideFloat::FromInteger(Uint128{limbs.back()} << 64 | limbs[below.size()],
                                exponent + 64 * static_cast<int>(below.size()), inexact);
}

}  // namespace gradcoord
