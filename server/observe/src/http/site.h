#pragma once

#include <chrono>
#include <mutex>
#include <utility>

#include "gradcoord/observe/http_server.h"
#include "http/http.h"
#include "http/own_names.h"

namespace gradcoord::observe {

// What each path serves, and to whom. Thread-safe. The HttpServer owns it, and each connection's
// thread calls it.
class Site {
 public:
  Site(const std::string& listen, const Monitor& monitor, HttpOptions options)
      : monitor_(monitor), options_(std::move(options)), names_(listen, options_) {}

  // `tls` is the connection, if it is encrypted.
  Response Serve(const Request& request, const ssl_st* tls);

 private:
  Response Probe(bool readiness) const;
  absl::Status RefreshSnapshot();

  const Monitor& monitor_;
  const HttpOptions options_;
  const OwnNames names_;

  // Guards the rest, and is held while rendering, so that watchers take at most one core.
  std::mutex mutex_;
  v1::StatusReply snapshot_;
  std::chrono::steady_clock::time_point expiry_;
};

}  // namespace gradcoord::observe
