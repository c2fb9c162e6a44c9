#pragma once

#include <chrono>
#include <cstddef>

#include "gradcoord/core/time.h"

namespace gradcoord::server {

using gradcoord::Time;

// The coordinator's timers and limits, which are the flags of `gradcoord serve`.
//
//   grace            A rank's stream closed, and no new one came: MembershipChanged.
//   silence_timeout  A rank sent nothing, not even a heartbeat: it is evicted. A worker that hears
//                    nothing opens a new stream after three quarters of it.
//   stall_warning    Ranks wait for one that does not move: they and the log are warned.
//   stall_timeout    They still wait: StallError, and an elastic job evicts that rank.
//
// Both ends use a clock that stands still while their own process is stopped, so a coordinator that
// was paused evicts nobody for it. But a worker's pause can add up with its coordinator's to an
// eviction that neither would cause alone.
struct Config {
  Time grace = std::chrono::milliseconds(500);  // For a closed stream to come back.
  Time silence_timeout = std::chrono::seconds(10);
  Time stall_warning = std::chrono::seconds(60);
  Time stall_timeout = std::chrono::minutes(10);
  Time settle = std::chrono::seconds(1);  // A failing round waits this long to hear from the rest.

  size_t max_jobs = 1024;
  size_t max_ranks = 131072;  // Over all jobs.
  size_t max_job_bytes = size_t{512} << 20;
  size_t max_bytes = size_t{2048} << 20;

  // An elastic job with no members yet, and room for more, starts this long after the last arrival.
  Time gather = std::chrono::seconds(1);
  // An elastic job, or one that was taken over, is forgotten when nobody has come for this long.
  Time abandon_timeout = std::chrono::minutes(10);

  // In place of `stall_timeout`, for a wait on a rank that shows that it still works.
  Time busy_timeout = std::chrono::hours(3);
  size_t keep_ended = 100;  // Post-mortems.
};

}  // namespace gradcoord::server
