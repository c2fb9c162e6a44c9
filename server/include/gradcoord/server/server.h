#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/core/error.h"
#include "gradcoord/server/config.h"

namespace gradcoord::access {
class Gate;
}  // namespace gradcoord::access

namespace gradcoord::v1 {
class StatusReply;
class StatusRequest;
}  // namespace gradcoord::v1

namespace gradcoord::server {

class Observer;
class Store;

// What concerns the server and not the coordinator inside it.
struct ServerOptions {
  std::string token;  // If not empty, every call must present it.
  bool log = true;

  // With a store, jobs outlive the server, and of all servers on it one leads and the rest stand
  // by.
  std::shared_ptr<Store> store;
  // The HOST:PORT that standbys send workers to. Port 0 is the one that was bound. By default the
  // address that it listens on, or for a wildcard the one that other hosts are likeliest to reach.
  std::string advertise;
  // A leader that does not renew its lease for this long is replaced.
  Time lease_duration = std::chrono::seconds(5);
  // Called at most once, as an Observer is, if the lease proves corrupt too late for Start to fail.
  // The server will never lead again. It must not block.
  std::function<void(const absl::Status&)> on_fatal;

  std::shared_ptr<Observer> observer;
  std::shared_ptr<access::Gate> gate;  // Tokens and TLS, in place of `token`.

  // The most threads that serve calls. It starts with one, and uses another for each
  // `workers_per_thread` that are connected.
  int threads = 1;
  int workers_per_thread = 256;
};

// A coordinator served over gRPC, on threads of its own. It logs through spdlog's default logger,
// which must not block. Destroying it hands its lease over, closes every stream and stops them. The
// caller of Start owns it.
class Server {
 public:
  // Listens on HOST:PORT; port 0 picks a free one. Fails, with the cause, on a malformed address,
  // one that is not this machine's, a port in use, or a corrupt store. With a store it returns when
  // it leads, has found another leader, has failed to reach the store, or has tried for five
  // seconds.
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

  // What a caller with every right is told. It fails if the server, which also waits for the
  // Observer, does not answer within five seconds. Thread-safe.
  virtual absl::StatusOr<v1::StatusReply> Status(const v1::StatusRequest& request) = 0;
};

}  // namespace gradcoord::server
