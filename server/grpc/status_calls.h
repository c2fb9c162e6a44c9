#pragma once

#include <array>
#include <memory>
#include <optional>

#include "calls.h"

namespace gradcoord::server {

// Serves GetStatus. Only so many calls are served at once, which bounds the memory of their
// replies. The server owns it, and every method needs the server's lock.
class StatusCalls {
 public:
  explicit StatusCalls(const Serving& serving);

  void Tick();

 private:
  struct Call {
    grpc::ServerContext context;
    v1::StatusRequest request;
    grpc::ServerAsyncResponseWriter<v1::StatusReply> responder{&context};
    Tag accepted, finished;
    std::optional<Time> replying_since;
  };

  void Accept(std::unique_ptr<Call>& slot);
  void Answer(Call& call) const;

  Serving serving_;
  std::array<std::unique_ptr<Call>, 8> calls_;
};

}  // namespace gradcoord::server
