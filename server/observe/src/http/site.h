#pragma once

#include <mutex>

#include "gradcoord/observe/http_server.h"
#include "http/http.h"
#include "metrics/coordinator_log.h"
#include "metrics/snapshots.h"

namespace gradcoord::observe {

// What each path serves, and to whom. Thread-safe. The HttpServer owns it, and each connection's
// thread calls it.
class Site {
 public:
  Site(const CoordinatorLog& log, HttpOptions options);

  // `tls` is the connection, if it is encrypted.
  Response Serve(const Request& request, const ssl_st* tls);

 private:
  Response Probe(bool readiness) const;
  Response Refuse(const absl::Status& why) const;

  const CoordinatorLog& log_;
  const HttpOptions options_;
  Snapshots snapshots_;
  std::mutex rendering_;  // One at a time, so that watchers take at most one core.
};

}  // namespace gradcoord::observe
