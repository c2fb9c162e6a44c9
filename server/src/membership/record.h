#pragma once

#include <optional>
#include <string>
#include <vector>

#include "gradcoord/v1/record.pb.h"
#include "gradcoord/v1/stream.pb.h"
#include "membership/worker.h"

// Making, checking and reading the JobRecord of an epoch. These functions keep no state.
namespace gradcoord::server {

inline constexpr uint64_t kMaxEpoch = uint64_t{1} << 53;

// The record of the epoch that follows `last`, with the waiting workers that are connected. Gives
// those that it takes their new ranks, and the others none.
v1::JobRecord NextRecord(const v1::JobRecord& last, const JobSize& size, WorkerMap& workers);

// Why a stored record cannot be used, or nothing.
std::optional<Error> CheckRecord(const v1::JobRecord& record);

JobSize SizeOf(const v1::JobRecord& record);

// By rank, with no streams.
std::vector<Peer> PeersOf(const v1::JobRecord& record);

// Fills in ranks_on_machine and ranks_on_host of the workers that have a rank.
void CountNeighbours(const v1::JobRecord& record, WorkerMap& workers);

// A sample of the hosts of the workers that have a rank.
v1::Hosts HostsOf(const WorkerMap& workers);

}  // namespace gradcoord::server
