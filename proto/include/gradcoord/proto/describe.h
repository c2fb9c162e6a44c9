#pragma once

#include <string>

#include "gradcoord/v1/history.pb.h"

// A job's history in words, which the log, the status and the page share. Whatever the input, the
// output is one printable line. Any thread may call these.
namespace gradcoord::proto {

// "data". "unknown" for none, and for one that is newer than this build.
std::string PhaseWord(v1::Phase phase);

// "rank 3 (node-a, pid 12)". The pid is left out if it is 0.
std::string NameRank(int rank, const std::string& host, int64_t pid);

// `step 6 was not finite: it began in the loss of rank 1 (node-a), in microbatch 0, and ...`
std::string DescribeNonfinite(const v1::JobHistory::Step& step);

// `rank 1 (node-a, pid 12) is slow: ...`
std::string DescribeStraggler(const v1::Straggler& straggler);

}  // namespace gradcoord::proto
