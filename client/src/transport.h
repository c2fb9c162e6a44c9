#pragma once

#include <memory>
#include <string>

#include "gradcoord/client/options.h"
#include "gradcoord/client/session.h"

namespace gradcoord::client {

// Carries a Session's streams. Its Connection owns it. One thread at a time may be in Wait while
// another, holding the session's lock, calls the rest.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void Perform(const Session::Action& action, const Route::Target& target) = 0;

  // Returns whether an event came. If one did, Dispatch it before the next Wait.
  virtual bool Wait(Time timeout) = 0;
  virtual void Dispatch(Session& session, Time now) = 0;

  // Where the last stream to connect went.
  virtual const std::string& coordinator_ip() const = 0;
};

std::unique_ptr<Transport> MakeGrpcTransport(const JobOptions& options);

}  // namespace gradcoord::client
