#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/core/address.h"

// What a pod is told about its cluster. These are plain values, for any thread.
namespace gradcoord::server::kubernetes {

struct Cluster {
  Address server;
  std::string credentials;  // A folder with the files token and ca.crt.
  std::string space;        // The namespace.
};

// Checks the variables and the files, but calls nobody. An empty argument means the pod's own.
absl::StatusOr<Cluster> FindCluster(const std::string& credentials, const std::string& space);

// One of the small files that the kubelet mounts, without the white space around it.
absl::StatusOr<std::string> ReadCredential(const std::string& folder, const std::string& file);

// Whether `name` is fit for an object, and for a label. `what` begins the error.
absl::Status CheckLabel(const std::string& what, const std::string& name);

}  // namespace gradcoord::server::kubernetes
