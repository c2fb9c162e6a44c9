#pragma once

#include <functional>

#include "gradcoord/access/gate.h"
#include "gradcoord/v1/coordinator.grpc.pb.h"
#include "host.h"

namespace gradcoord::server {

// Raw, so that a reply to many ranks is serialised once, and a bad request gets an answer.
using Service = v1::Coordinator::WithRawMethod_Attach<v1::Coordinator::WithAsyncMethod_GetStatus<
    v1::Coordinator::WithAsyncMethod_Drain<v1::Coordinator::Service>>>;

// What the completion queue hands back.
using Tag = std::function<void(bool ok)>;

// How long a dismissed stream, or a status reply, gets to be read.
inline constexpr Time kLinger = std::chrono::seconds(5);

// What the calls of a server share, all under its one lock.
struct Serving {
  Service& service;
  grpc::ServerCompletionQueue& queue;
  const access::Gate& gate;
  Host& host;
  const Time& now;  // Of the event in hand.
};

}  // namespace gradcoord::server
