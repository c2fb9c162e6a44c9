#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>

#include "budget.h"
#include "streams.h"

namespace gradcoord::server {

// What a coordinator's jobs share. The Coordinator owns it, and alone changes what it says of the
// store. Not thread-safe.
struct CoordinatorContext {
  const Config config;
  const std::optional<v1::Leadership> leadership;  // Absent if there is no store.
  const std::optional<size_t> max_record_bytes;
  bool has_lease = true;
  std::string lease_trouble;  // Why it has none, if that is known.
  // Until then, members of elastic jobs that it has no record of may be about to reconnect.
  Time expects_workers_until{};
  std::map<std::string, std::string> damaged;  // What was wrong with these jobs' records.
  Budget budget{config.max_bytes, "--max-bytes"};
  Streams streams;
};

}  // namespace gradcoord::server
