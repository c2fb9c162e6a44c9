#pragma once

#include <chrono>
#include <optional>

#include "gradcoord/core/address.h"
#include "gradcoord/core/descriptor.h"

namespace gradcoord::client {

// Tells an address where no host is, as that of a deleted pod, from a coordinator that is only
// slow. gRPC is silent on both, but a busy host's kernel still takes a TCP connection. So once a
// dial has been silent for a moment, this makes one and says nothing on it.
//
// The dial's owner owns it, and polls it from one thread at a time. It never blocks.
class Knock {
 public:
  enum class Finding { kNone, kHost, kNoHost };

  // `ip` is numeric.
  Finding Poll(const Address& ip);

 private:
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
  std::optional<Descriptor> socket_;
};

}  // namespace gradcoord::client
