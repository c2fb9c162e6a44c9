#pragma once

#include <functional>
#include <memory>

#include "gradcoord/observe/http_server.h"
#include "gradcoord/server/server.h"
#include "options.h"

namespace gradcoord::cli {

// A server with all that the flags put around it. Destroying it also writes out the log. Serve or
// Run owns it, and only the main thread uses it.
struct Coordinator {
  // Readies this process to be a coordinator, and starts one. Threads run from here on, so fork and
  // block signals first. `on_fatal` is as in ServerOptions.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Start(
      const CoordinatorOptions& given, std::function<void(const absl::Status&)> on_fatal = {});
  ~Coordinator();

  std::unique_ptr<server::Server> server;
  std::unique_ptr<observe::HttpServer> http;  // Null without --http.
};

}  // namespace gradcoord::cli
