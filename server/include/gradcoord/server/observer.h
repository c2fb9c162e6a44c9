#pragma once

#include <span>

#include "gradcoord/server/events.h"

namespace gradcoord::server {

// Told what a Server does, one call at a time. Every stream waits for it, so it must not block. The
// first calls come on the thread that is in Server::Start, and later ones on any of the server's.
// It must not call the Server. ServerOptions shares it with whoever made it.
class Observer {
 public:
  enum class Role { kStandby, kLeader, kLeaderWithoutLease };

  virtual ~Observer() = default;

  virtual void OnEvents(std::span<const Event> events) = 0;

  // With no store, a server leads in term 0. A standby has no jobs, though no event ends them.
  virtual void OnRole(Role role, uint64_t term) = 0;

  virtual void OnStoreWrite(bool ok, Time duration) = 0;
};

}  // namespace gradcoord::server
