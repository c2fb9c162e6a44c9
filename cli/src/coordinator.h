#pragma once

#include <functional>
#include <memory>
#include <string>

#include "gradcoord/observe/http_server.h"
#include "gradcoord/server/server.h"
#include "options.h"

namespace gradcoord::cli {

// A server with all that the flags put around it. Destroying it also writes out the log. Serve or
// Run owns it, and only the main thread uses it.
class Coordinator {
 public:
  using OnFatal = std::function<void(const absl::Status&)>;  // As in ServerOptions.

  // Readies this process to be a coordinator, and starts one. Threads run from here on, so fork and
  // block signals first.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Start(const CoordinatorOptions& given,
                                                            OnFatal on_fatal = {});
  ~Coordinator();

  const server::Server& server() const { return *server_; }
  std::string http_address() const { return http_ ? http_->address() : ""; }

 private:
  std::unique_ptr<server::Server> server_;
  std::unique_ptr<observe::HttpServer> http_;
};

}  // namespace gradcoord::cli
