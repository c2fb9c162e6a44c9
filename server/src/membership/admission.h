#pragma once

#include <optional>

#include "gradcoord/core/error.h"
#include "membership/job.h"

// Why a Join is refused. These functions change nothing.
namespace gradcoord::server {

// Why the Join is malformed, or does not belong on a stream that is so bound; or nothing.
std::optional<Error> CheckJoin(const v1::Join& join, const Streams::Binding& bound);

// Why the Join's job cannot start beside so many `jobs` and `ranks`, or nothing.
std::optional<Error> CheckLimits(const v1::Join& join, const Config& config, size_t jobs,
                                 size_t ranks);

// Why `job` cannot take a Join that is well formed, or nothing.
std::optional<Error> CheckClaim(const Job& job, const v1::Join& join);

}  // namespace gradcoord::server
