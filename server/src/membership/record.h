#pragma once

#include <optional>

#include "gradcoord/v1/record.pb.h"
#include "membership/worker.h"

// Making and checking the JobRecord of an epoch. These functions keep no state.
namespace gradcoord::server {

inline constexpr uint64_t kMaxEpoch = uint64_t{1} << 53;

// The record of the epoch that follows `last`, with as many of the waiting workers that are
// connected as fit its size. Gives those that it takes their new ranks, and the others none.
v1::JobRecord NextRecord(const v1::JobRecord& last, const JobSize& size, WorkerMap& workers);

// Why a stored record cannot be used, or nothing.
std::optional<Error> CheckRecord(const v1::JobRecord& record);

}  // namespace gradcoord::server
