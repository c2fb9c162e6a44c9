#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cluster.h"

namespace httplib {
class SSLClient;
struct Request;
struct Response;
}  // namespace httplib

namespace gradcoord::server::kubernetes {

using Json = nlohmann::json;

// The string at a JSON pointer such as "/metadata/name", or "" if there is none.
std::string TextAt(const Json& object, const std::string& pointer);

struct Call {
  std::string what;  // Completes "cannot ...", as in: read the Lease "a/b".
  std::string method;
  std::string path;
  Json body;
  std::map<std::string, std::string> query;
};

// One connection to the API server, for one thread. The token is read for every call, and the
// certificate authority for every connection, as both are rotated. The Kubernetes store owns one
// for the lease and one for the jobs.
class ApiClient {
 public:
  ApiClient(const Cluster& cluster, std::chrono::seconds timeout);
  ~ApiClient();

  // NotFound if the object or its namespace is missing, and Aborted if the object has changed or
  // exists already. A call may be sent twice, so a write must name the version that it replaces.
  //
  // When the server asks for a pause, nothing is sent until that is over. The call waits for it if
  // it ends within the timeout, and is otherwise Unavailable.
  absl::StatusOr<Json> Send(const Call& call);

  // The server's clock at its last reply, or the infinite past.
  absl::Time server_time() const { return server_time_; }

 private:
  using Clock = std::chrono::steady_clock;

  absl::StatusOr<Json> Exchange(const Call& call);
  absl::StatusOr<httplib::Response> Transmit(const httplib::Request& request);
  absl::Status Connect();
  absl::Status Refusal(int code, const Json& reply) const;

  const Address server_;
  const std::string credentials_;
  const std::chrono::seconds timeout_;
  std::unique_ptr<httplib::SSLClient> client_;
  Clock::time_point used_at_;
  Clock::time_point paused_until_;
  absl::Status pause_cause_;
  absl::Time server_time_ = absl::InfinitePast();
};

}  // namespace gradcoord::server::kubernetes
