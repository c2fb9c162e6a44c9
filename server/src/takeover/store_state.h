#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "gradcoord/v1/values.pb.h"

namespace gradcoord::server {

// What the coordinator's jobs need to know of its store and its lease. The Coordinator owns and
// changes it, and they only read it.
struct StoreState {
  std::optional<v1::Leadership> leadership;  // Absent if there is no store.
  std::optional<size_t> max_record_bytes;
  bool has_lease = true;
  std::string lease_trouble;  // Why it has none, if that is known.
};

}  // namespace gradcoord::server
