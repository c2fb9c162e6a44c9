#pragma once

#include <optional>

#include "membership/workers.h"

namespace gradcoord::server {

// Says when enough workers have waited long enough for a job's next epoch. Its Job owns it. Not
// thread-safe.
//
// There is no quorum while any worker is still a member, so two epochs never overlap.
class Quorum {
 public:
  Quorum(const Workers& workers, Time gather) : workers_(workers), gather_(gather) {}

  void Update(Time now);  // After any change to the workers.
  bool Ready(Time now) const;

 private:
  const Workers& workers_;
  Time gather_;
  std::optional<Time> since_;  // While enough are waiting.
};

}  // namespace gradcoord::server
