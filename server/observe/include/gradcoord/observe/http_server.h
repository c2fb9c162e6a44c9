#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/access/gate.h"
#include "gradcoord/observe/monitor.h"
#include "gradcoord/v1/status.pb.h"

namespace gradcoord::observe {

struct HttpOptions {
  // Required. A snapshot from the coordinator, asked for on several threads. /healthz fails when
  // this does.
  std::function<absl::StatusOr<v1::StatusReply>(const v1::StatusRequest&)> status;

  // Decides who sees which jobs. If it has TLS, the port speaks HTTPS, and only probes may use
  // plain HTTP. Without a gate, everyone sees everything.
  std::shared_ptr<const access::Gate> gate;

  // More host names to answer to, beside IP addresses, localhost, the machine's name, the host
  // that it listens on and the names in its certificate. The probes answer to any.
  std::vector<std::string> names;
};

// Serves /metrics, /healthz, /readyz and the status page. Destroying it closes its connections, and
// waits for any call of `status` that is running. Whoever starts it owns it. It runs on threads of
// its own, and any thread may ask for its address.
//
// /healthz is 200 while the coordinator answers within five seconds. So is /readyz, except on a
// standby that cannot use its store.
class HttpServer {
 public:
  // Listens on HOST:PORT; port 0 picks a free one. Fails, with the cause, on a malformed address,
  // one that is not this machine's or that the gate forbids, or a port in use. `monitor` must
  // outlive the server. The process ignores SIGPIPE from then on.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const std::string& listen,
                                                           const Monitor& monitor,
                                                           HttpOptions options);
  virtual ~HttpServer() = default;

  // HOST:PORT, with the port that was bound.
  virtual std::string address() const = 0;
};

}  // namespace gradcoord::observe
