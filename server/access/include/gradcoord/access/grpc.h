#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "gradcoord/access/gate.h"
#include "gradcoord/core/time.h"

namespace grpc {
class ServerBuilder;
class ServerCompletionQueue;
class ServerContextBase;
class ServerCredentials;
class Status;
}  // namespace grpc

// The gate's side of a gRPC server.
namespace gradcoord::access {

// Plain ones, or TLS with the gate's newest pair. A handshake takes any client certificate, or
// none, because gRPC could not say why it refused one: every call must go through Admit.
std::shared_ptr<grpc::ServerCredentials> Credentials(std::shared_ptr<const Gate> gate);

// Checks a call's certificate and its token.
absl::StatusOr<Pass> Admit(const Gate& gate, const grpc::ServerContextBase& context);

// The same code and reason.
grpc::Status ToGrpc(const absl::Status& status);

// gRPC health, which is open to all, and reflection, which is for admitted callers. They run on the
// server's completion queue, and every method here is for that queue's thread. The gRPC server owns
// it.
class StandardServices {
 public:
  // What it puts in the queue is a pointer to one of these. Call a copy, with the event's `ok`.
  using Tag = std::function<void(bool ok)>;

  // Before the server is built. Destroy it once the queue is shut down and drained, and before the
  // server.
  static std::unique_ptr<StandardServices> Register(grpc::ServerBuilder& builder,
                                                    std::shared_ptr<const Gate> gate);
  virtual ~StandardServices() = default;

  // Once, after the server has started.
  virtual void Start(grpc::ServerCompletionQueue& queue) = 0;

  // Several times a second. The health of "gradcoord.v1.Coordinator" follows `leading`.
  virtual void OnTick(Time now, bool leading) = 0;
};

}  // namespace gradcoord::access
