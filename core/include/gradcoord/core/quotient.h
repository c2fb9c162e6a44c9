#pragma once

#include <cstdint>
#include <span>

#include "gradcoord/core/exact_sum.h"
#include "gradcoord/core/wide_float.h"

namespace gradcoord {

// A sum in which each term was counted `copies` times.
struct CopiedSum {
  uint32_t copies = 1;  // At least 1.
  ExactSum sum;
};

// The total of |sum| / copies, added as one fraction and rounded once. The result depends on that
// fraction's value alone, however it was split into terms.
WideFloat SumOfQuotients(std::span<const CopiedSum> terms);

}  // namespace gradcoord
