#pragma once

#include <string>
#include <vector>

#include "gradcoord/core/error.h"
#include "gradcoord/v1/status.pb.h"

// A status reply as text, and what both forms derive from it. Any thread may call these.
namespace gradcoord::cli {

// The reply as tables, for people. A job's length does not grow with its ranks or groups: what
// needs attention is shown, and the rest is counted.
std::string StatusReport(const std::string& address, const v1::StatusReply& reply);

// The whole reply. Scripts rely on its keys: add to them, and never rename one.
std::string StatusJson(const std::string& address, const v1::StatusReply& reply);

// Parts of a job's report: what is wrong with it now, what has happened to it, and its stacks.
std::string TroubleReport(const v1::JobStatus& job);
std::string HistoryReport(const v1::JobStatus& job);
std::string StacksReport(const v1::JobStatus& job);

// Lines up rows of printable text in columns. All are as long as the first.
using Row = std::vector<std::string>;
std::string FormatTable(const std::vector<Row>& rows, size_t indent);

// "3 min", for times that may be long.
std::string FormatAge(int64_t milliseconds);

// A newer coordinator may send a kind of error that this build has no name for.
inline std::string KindWord(v1::ErrorKind kind) {
  if (!v1::ErrorKind_IsValid(kind) || kind == v1::ERROR_KIND_UNSPECIFIED) return "Error";
  return ErrorKindName(static_cast<ErrorKind>(kind));
}

// Ranks that have never joined. A truncated reply does not tell, and an elastic job has none.
inline std::vector<int> AbsentRanks(const v1::JobStatus& job) {
  std::vector<int> absent;
  if (job.truncated() || job.max_workers() != 0 || job.state() == v1::JobStatus::STATE_ENDED)
    return absent;
  auto member = job.members().begin();
  for (int rank = 0; rank < job.world_size(); ++rank) {
    while (member != job.members().end() && member->rank() < rank) ++member;
    if (member == job.members().end() || member->rank() != rank) absent.push_back(rank);
  }
  return absent;
}

}  // namespace gradcoord::cli
