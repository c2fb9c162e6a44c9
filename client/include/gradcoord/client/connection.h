#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/client/options.h"
#include "gradcoord/client/session.h"
#include "gradcoord/core/network.h"

namespace gradcoord::client {

// A Session on a gRPC stream, with blocking calls. A Job shares it with its groups and layouts.
// Thread-safe: calls take turns. Each fails with a status that carries an Error.
//
// The calling thread does its own call's I/O, which saves two thread switches a round. Between
// calls a thread of the connection's sends heartbeats and listens for alarms.
class Connection {
 public:
  // Checks the options, and returns when the first epoch has formed.
  static absl::StatusOr<std::unique_ptr<Connection>> Open(JobOptions options);

  // Closes. In a forked child it touches nothing, and every call is refused.
  ~Connection();

  const JobOptions& options() const;
  v1::Joined joined() const;
  bool ending() const;
  bool leave_requested() const;
  int newcomers() const;

  // See Job.
  absl::StatusOr<Endpoint> FindEndpoint(const std::string& preferred) const;

  // See Session.
  absl::StatusOr<v1::Result> Round(v1::Contribution contribution, ShardSumSource shard_sums = {});
  absl::Status SetKey(std::string key, std::string value);
  absl::StatusOr<std::string> GetKey(std::string key, std::chrono::milliseconds timeout);
  absl::Status Rejoin();
  absl::Status Rejoin(std::optional<uint64_t> progress);
  void RequestLeave();  // Safe in a signal handler.
  void Close();

 private:
  class Impl;
  explicit Connection(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace gradcoord::client
