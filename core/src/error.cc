#include "gradcoord/core/error.h"

namespace gradcoord {

const char* ErrorKindName(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kArgument:
      return "ArgumentError";
    case ErrorKind::kLayout:
      return "LayoutError";
    case ErrorKind::kReplica:
      return "ReplicaError";
    case ErrorKind::kOrder:
      return "OrderError";
    case ErrorKind::kStall:
      return "StallError";
    case ErrorKind::kMembershipChanged:
      return "MembershipChanged";
    case ErrorKind::kJoin:
      return "JoinError";
    case ErrorKind::kAuth:
      return "AuthError";
    case ErrorKind::kUnavailable:
      return "Unavailable";
    case ErrorKind::kFinished:
      return "JobFinished";
    case ErrorKind::kBalance:
      return "BalanceError";
  }
  return "Error";
}

}  // namespace gradcoord
