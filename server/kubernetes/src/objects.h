#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "api_client.h"
#include "gradcoord/server/store.h"

// A store's values as Kubernetes objects. Each has the annotations gradcoord/format (1) and
// gradcoord/term.
//
//   Lease STORE                    holderIdentity, and the annotations gradcoord/store-id, /address
//                                  and /duration-us
//   ConfigMap STORE-job-HASH       `job` and `record`, a JobRecord, in binaryData. HASH is the
//                                  first 32 hexadecimal digits of the SHA-256 of the job's name.
//   ConfigMap STORE-damaged-HASH   A record that could not be used, labelled gradcoord/damaged
namespace gradcoord::server::kubernetes {

// On every object, with the store's name.
inline constexpr std::string_view kStoreLabel = "gradcoord/store";
// What the API server allows in one ConfigMap, here the job's name and its record.
inline constexpr size_t kConfigMapBytes = size_t{1} << 20;

// A valid name for any job.
std::string ConfigMapName(const std::string& store, const std::string& job);

// An object's uid and resourceVersion. With both, a write cannot revive a deleted Lease.
StoreVersion VersionOf(const Json& object);
Json Preconditions(const StoreVersion& version);

Json ToLease(const std::string& store, const Lease& lease);
Json ToConfigMap(const std::string& store, const StoredJob& job);

// A copy of a ConfigMap that is no record of the store. Its name is that version's own.
Json ToDamaged(const std::string& store, const Json& object);

// DataLoss, with words that follow the object's name, if it cannot be used.
absl::StatusOr<Lease> FromLease(const Json& object, absl::Time server_time);
absl::StatusOr<StoredJob> FromConfigMap(const std::string& store, const Json& object);

}  // namespace gradcoord::server::kubernetes
