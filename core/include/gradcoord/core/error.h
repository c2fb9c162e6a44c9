#pragma once

#include <string>
#include <vector>

namespace gradcoord {

// docs/reference/errors.md explains each kind. The numbers are those of the wire.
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

// `ranks` is complete even where the message, to fit a screen, names only a few. It has the job's
// ranks, also for an error in a group:
//
//   Ranks disagree                 The minority, or on a tie all involved. A rank that comes more
//                                  than --settle late gets the same error, but has no vote.
//   A bad argument, or an abort    Each rank that did so. One that reports only a broken engine
//                                  counts if no other does.
//   A gradient out of balance      The rank that makes the difference, or else all that hold it.
//   A shard held too often         Its holders.
//   A deadlock                     The ranks of the cycle.
//   A stall                        Those that are waited for, and wait for nobody.
//   A rank dies, leaves, rejoins   That rank.
//   Unavailable, AuthError         Usually none.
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
