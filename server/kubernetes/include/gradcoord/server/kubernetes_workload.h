#pragma once

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "gradcoord/core/time.h"

namespace gradcoord::server {

struct ScaleToZeroOptions {
  std::string workload;     // deployment/NAME or statefulset/NAME, in the pod's namespace.
  Time after{};             // How long its pods stay once all have finished.
  std::string credentials;  // As for the store.
};

// Ends a workload whose pods train in an init container, which Kubernetes does not run again once
// it has succeeded. Waits until no pod that has a node is still at that stage, and scales the
// workload to zero. It outwaits an API server that is away, and tells `say` what it waits for.
absl::Status ScaleToZero(const ScaleToZeroOptions& options,
                         const std::function<void(const std::string&)>& say);

}  // namespace gradcoord::server
