#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/status/statusor.h"
#include "gradcoord/observe/http_server.h"

namespace gradcoord::observe {

// Snapshots of every job, none cut short for the size of the others. They are made on the thread
// that serves rounds, so one that was slow to make is used again for a while. Thread-safe. The Site
// owns it.
class Snapshots {
 public:
  using Source = decltype(HttpOptions::status);

  explicit Snapshots(Source source) : source_(std::move(source)) {}

  absl::StatusOr<std::shared_ptr<const v1::StatusReply>> Get();

 private:
  const Source source_;
  std::mutex mutex_;  // Guards the rest.
  std::shared_ptr<const v1::StatusReply> last_;
  std::chrono::steady_clock::time_point expiry_;
};

}  // namespace gradcoord::observe
