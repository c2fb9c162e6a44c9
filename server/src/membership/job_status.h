#pragma once

#include <cstddef>
#include <string>

#include "gradcoord/v1/status.pb.h"
#include "membership/job.h"

// A job as people see it, in `gradcoord status` and in a waiting worker's log. These functions
// change nothing.
namespace gradcoord::server {

// What keeps the next epoch from starting, in words that follow "waits for".
std::string WaitingFor(const Job& job, Time now);

// Fills in `status`, with members and groups while `room` bytes remain.
void ReportJob(const Job& job, bool all_stacks, Time now, size_t& room, v1::JobStatus& status);

}  // namespace gradcoord::server
