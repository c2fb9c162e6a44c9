#include "cluster.h"

#include <cstdlib>
#include <optional>

#include "gradcoord/core/text.h"
#include "gradcoord/credentials/file.h"

namespace gradcoord::server::kubernetes {
namespace {

constexpr char kPodCredentials[] = "/var/run/secrets/kubernetes.io/serviceaccount";
constexpr size_t kLabelBytes = 63;

absl::StatusOr<Address> FindApiServer() {
  const char* host = std::getenv("KUBERNETES_SERVICE_HOST");
  const char* port = std::getenv("KUBERNETES_SERVICE_PORT");
  if (host == nullptr || port == nullptr) {
    return absl::FailedPreconditionError(
        "the Kubernetes API needs KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT, which are "
        "set in every pod. Outside a cluster, give a coordinator --state-dir");
  }
  const std::string name(Trim(host));
  const std::optional<Address> server =
      ParseAddress((name.starts_with('[') ? name : "[" + name + "]") + ":" + port);
  if (!server || server->port == 0) {
    return absl::InvalidArgumentError("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are " +
                                      Quote(host) + " and " + Quote(port) +
                                      ", which are not a host and a port");
  }
  return *server;
}

}  // namespace

absl::StatusOr<Cluster> FindCluster(const std::string& credentials, const std::string& space) {
  const absl::StatusOr<Address> server = FindApiServer();
  if (!server.ok()) return server.status();
  const std::string folder = credentials.empty() ? kPodCredentials : credentials;
  for (const char* file : {"token", "ca.crt"}) {
    const absl::StatusOr<std::string> text = ReadCredential(folder, file);
    if (!text.ok()) return text.status();
  }
  absl::StatusOr<std::string> own = std::string(Trim(space));
  if (own->empty()) own = ReadCredential(folder, "namespace");
  if (!own.ok()) return own.status();
  if (absl::Status status = CheckLabel("the namespace", *own); !status.ok()) return status;
  return Cluster{*server, folder, *own};
}

absl::StatusOr<std::string> ReadCredential(const std::string& folder, const std::string& file) {
  const auto read = credentials::ReadFile("service account's file", folder + "/" + file);
  if (!read.ok()) return absl::FailedPreconditionError(read.status().message());
  if (Trim(read->text).empty()) return absl::FailedPreconditionError(read->name + " is empty");
  return std::string(Trim(read->text));
}

absl::Status CheckLabel(const std::string& what, const std::string& name) {
  if (!name.empty() && name.size() <= kLabelBytes && name.front() != '-' && name.back() != '-' &&
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      what + " " + Quote(name) +
      " must be 1 to 63 lower-case letters, digits and hyphens, with no hyphen at either end");
}

}  // namespace gradcoord::server::kubernetes
