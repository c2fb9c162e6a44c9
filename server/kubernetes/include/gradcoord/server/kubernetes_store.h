#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/server/store.h"

namespace gradcoord::server {

struct KubernetesStoreOptions {
  // Of the Lease. It also labels the jobs' ConfigMaps, and starts their names.
  std::string name;
  std::string kubernetes_namespace;  // Empty: the one that `credentials` names.
  // A folder with the files token, ca.crt and namespace. Empty: the pod's.
  std::string credentials;
};

// A Store in the API server that KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT name. It
// checks the options and the files, but calls nobody, so a coordinator can start during an outage.
absl::StatusOr<std::unique_ptr<Store>> OpenKubernetesStore(const KubernetesStoreOptions& options);

}  // namespace gradcoord::server
