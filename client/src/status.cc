#include "gradcoord/client/status.h"

#include <limits>

#include "absl/strings/cord.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord {
namespace {

constexpr char kPayloadType[] = "type.googleapis.com/gradcoord.v1.Error";

absl::StatusCode CodeOf(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kArgument:
    case ErrorKind::kLayout:
      return absl::StatusCode::kInvalidArgument;
    case ErrorKind::kReplica:
    case ErrorKind::kBalance:
      return absl::StatusCode::kDataLoss;
    case ErrorKind::kOrder:
    case ErrorKind::kJoin:
    case ErrorKind::kFinished:
      return absl::StatusCode::kFailedPrecondition;
    case ErrorKind::kStall:
      return absl::StatusCode::kDeadlineExceeded;
    case ErrorKind::kMembershipChanged:
      return absl::StatusCode::kAborted;
    case ErrorKind::kAuth:
      return absl::StatusCode::kUnauthenticated;
    case ErrorKind::kUnavailable:
      break;
  }
  return absl::StatusCode::kUnavailable;
}

}  // namespace

absl::Status ToStatus(const Error& error) {
  v1::Error payload;
  proto::Encode({error.kind, "", error.ranks}, payload);
  // Whatever a name, a file or a caller's own error has put in it, a message is only text.
  absl::Status status(CodeOf(error.kind),
                      Printable(error.message, std::numeric_limits<int32_t>::max()));
  status.SetPayload(kPayloadType, absl::Cord(payload.SerializeAsString()));
  return status;
}

std::optional<Error> ErrorOf(const absl::Status& status) {
  const auto bytes = status.GetPayload(kPayloadType);
  v1::Error payload;
  if (!bytes || !payload.ParseFromString(std::string{*bytes})) return std::nullopt;
  Error error = proto::Decode(payload);
  error.message = std::string{status.message()};
  return error;
}

std::string Describe(const absl::Status& status) {
  const std::optional<Error> error = ErrorOf(status);
  if (error) return ErrorKindName(error->kind) + (": " + error->message);
  return status.ok() ? "OK" : std::string{status.message()};
}

}  // namespace gradcoord
