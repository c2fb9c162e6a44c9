#pragma once

#include <string>
#include <vector>

namespace gradcoord {

// docs/errors.md gives each kind's causes and remedies. The numbers are those of the wire.
enum class ErrorKind {
  kArgument = 1,
  kLayout = 2,
  kReplica = 3,
  kOrder = 4,
  kStall = 5,
  kMembershipChanged = 6,
  kJoin = 7,
  kAuth = 8,
  kUnavailable = 9,
  kFinished = 10,
  kBalance = 11,
};

// "ArgumentError", "MembershipChanged" and so on.
const char* ErrorKindName(ErrorKind kind);

struct Error {
  ErrorKind kind = ErrorKind::kArgument;
  std::string message;
  std::vector<int> ranks;  // The job's ranks at fault, ascending.

  bool operator==(const Error&) const = default;
};

// Whose a rank's failure is. What its tensor engine reports is usually a symptom of another rank's
// fault, which the coordinator then looks for. The numbers are those of the wire.
enum class FailureSource { kOwn = 0, kEngine = 1, kEngineTimeout = 2 };

// Ranks have waited for a long time, in a round or in the engine. Each of them is told the same.
struct StallWarning {
  std::string message;
  std::vector<int> ranks;      // Those that hold it up, ascending.
  int first_waiting_rank = 0;  // If only this one prints the warning, a log has it once.
};

}  // namespace gradcoord
