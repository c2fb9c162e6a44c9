#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/core/address.h"

namespace httplib {
class SSLClient;
}

namespace gradcoord::server::kubernetes {

using Json = nlohmann::json;

// The string at a JSON pointer such as "/metadata/name", or "" if there is none.
std::string TextAt(const Json& object, const std::string& pointer);

// One of the small files that the kubelet mounts, without the white space around it.
absl::StatusOr<std::string> ReadCredential(const std::string& folder, const std::string& file);

struct Call {
  std::string what;  // Completes "cannot ...", as in: read the Lease "a/b".
  std::string method;
  std::string path;
  Json body;
  std::map<std::string, std::string> query;
};

// One connection to the API server, for one thread. The token is read for every call, and the
// certificate authority for every connection that follows a failure, as both are rotated. The
// Kubernetes store owns one for the lease and one for the jobs.
class ApiClient {
 public:
  ApiClient(Address server, std::string credentials, std::chrono::seconds timeout);
  ~ApiClient();

  // NotFound if the object or its namespace is missing, and Aborted if the object has changed or
  // exists already.
  absl::StatusOr<Json> Send(const Call& call);

 private:
  absl::StatusOr<Json> Exchange(const Call& call);
  absl::Status Connect();
  absl::Status Refusal(int code, const Json& reply) const;

  const Address server_;
  const std::string credentials_;
  const std::chrono::seconds timeout_;
  std::unique_ptr<httplib::SSLClient> client_;
};

}  // namespace gradcoord::server::kubernetes
