#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/core/error.h"
#include "gradcoord/server/config.h"

namespace gradcoord::server {

// What concerns the server and not the coordinator inside it.
struct ServerOptions {
  std::string token;  // If not empty, every call must present it.
  bool log = true;
};

// A coordinator served over gRPC, on two threads of its own. It logs through spdlog's default
// logger, which must not block. Destroying it closes every stream and stops them.
class Server {
 public:
  // Listens on HOST:PORT; port 0 picks a free one. Fails, with the cause, on a malformed address,
  // one that is not this machine's, or a port in use.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const std::string& listen,
                                                       const Config& config = {},
                                                       const ServerOptions& options = {});
  virtual ~Server() = default;

  // HOST:PORT, with the port that was bound.
  virtual const std::string& address() const = 0;

  // How many workers are connected. Thread-safe.
  virtual int workers() const = 0;

  // The last error that it logged, of any job. Thread-safe.
  virtual std::optional<Error> last_error() const = 0;
};

}  // namespace gradcoord::server
