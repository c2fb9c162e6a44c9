#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "gradcoord/v1/stream.pb.h"

namespace gradcoord::wire {

// An Attach stream on a connection of its own, with none of the client's logic. It reads only when
// asked to. Calls block, and the stream fails after a minute so that no test hangs.
class RawStream {
 public:
  explicit RawStream(const std::string& address);
  ~RawStream();  // Drops the connection without a word.

  // These return whether the stream was still open.
  bool SendBytes(const std::string& bytes);
  bool Send(const v1::WorkerMessage& message) { return SendBytes(message.SerializeAsString()); }

  // Nothing once the stream has ended.
  std::optional<v1::CoordinatorMessage> Read();

  // How gRPC says that the stream ended. Call it once, after Read has returned nothing.
  absl::StatusCode Finish();

 private:
  struct Call;
  std::unique_ptr<Call> call_;
};

}  // namespace gradcoord::wire
