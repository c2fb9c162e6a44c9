#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "context.h"
#include "gradcoord/v1/record.pb.h"

// The errors of workers that come at the wrong time in a job's life. These functions keep no state.
namespace gradcoord::server {

// For a worker that resumes an epoch which it is not in.
Error NotAMember(const v1::Join& join, const CoordinatorContext& context);

// For one that waited for the run whose last epoch had that number, or was a member of it.
Error JobFinished(const v1::Join& join, uint64_t last_epoch);

Error StillEnding(const std::string& job);

// See Joined.no_fresh_start.
std::optional<Error> NoFreshStart(const std::string& job, v1::JobRecord::FreshStart verdict,
                                  const Config& config);

// "rank 3 (node-a, pid 12)". In an elastic job a Join claims no rank.
std::string Claimant(const v1::Join& join);
std::vector<int> RanksOf(const v1::Join& join);

}  // namespace gradcoord::server
