#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "gradcoord/observe/monitor.h"
#include "gradcoord/v1/status.pb.h"

namespace gradcoord::observe {

// Whether a caller may see a job. An empty function sees everything.
using JobFilter = std::function<bool(std::string_view job)>;

// The functions are called on the HTTP server's threads, several at once.
struct HttpOptions {
  // A snapshot from the coordinator. /healthz fails when this does.
  std::function<absl::StatusOr<v1::StatusReply>(const v1::StatusRequest&)> status;

  // What a token may see, or why it is refused. A caller with none has an empty token. Without
  // this function, everyone sees everything.
  std::function<absl::StatusOr<JobFilter>(std::string_view token)> admit;

  // PEM files, read again when they change. With them the port speaks HTTPS as well as HTTP.
  std::string tls_cert_file;
  std::string tls_key_file;
};

// Serves /metrics, /healthz, /readyz and the status page. Destroying it closes its connections, and
// waits for any call of `status` that is running.
class HttpServer {
 public:
  // Listens on HOST:PORT; port 0 picks a free one. Fails, with the cause, on a malformed address,
  // one that is not this machine's, or a port in use. `monitor` must outlive the server.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const std::string& listen,
                                                           const Monitor& monitor,
                                                           HttpOptions options);
  virtual ~HttpServer() = default;

  // HOST:PORT, with the port that was bound.
  virtual const std::string& address() const = 0;
};

}  // namespace gradcoord::observe
