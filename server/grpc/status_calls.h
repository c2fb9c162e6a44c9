#pragma once

#include <array>
#include <memory>
#include <optional>

#include "calls.h"

namespace gradcoord::server {

// Serves an operator's calls, GetStatus and Drain. Only so many are served at once, which bounds
// the memory of their replies. The server owns it, and every method needs the server's lock.
class StatusCalls {
 public:
  explicit StatusCalls(const Serving& serving);

  void Tick();

 private:
  template <typename Request, typename Reply>
  struct Call {
    grpc::ServerContext context;
    Request request;
    Reply reply;
    grpc::ServerAsyncResponseWriter<Reply> responder{&context};
    Tag accepted, finished;
    JobFilter may_see;
    std::optional<Time> held_since;  // While its reply waits for the workers or the store.
    std::optional<Time> replying_since;
  };
  using StatusCall = Call<v1::StatusRequest, v1::StatusReply>;
  using DrainCall = Call<v1::DrainRequest, v1::DrainReply>;

  template <typename AnyCall>
  void Accept(std::unique_ptr<AnyCall>& slot);
  template <typename AnyCall>
  void Admit(AnyCall& call) const;
  template <typename AnyCall>
  void Advance(AnyCall& call) const;

  void Begin(StatusCall& call) const;
  void Begin(DrainCall& call) const;
  // These complete the reply, unless it must wait longer.
  bool Complete(StatusCall& call) const;
  bool Complete(DrainCall& call) const;

  Serving serving_;
  std::array<std::unique_ptr<StatusCall>, 8> status_calls_;
  std::array<std::unique_ptr<DrainCall>, 2> drain_calls_;
};

}  // namespace gradcoord::server
