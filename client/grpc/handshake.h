#pragma once

#include <chrono>
#include <future>
#include <optional>
#include <string>

#include "../src/secrets.h"
#include "gradcoord/core/address.h"
#include "gradcoord/core/descriptor.h"

namespace gradcoord::client {

// Why a coordinator was not reached.
struct Trouble {
  std::string cause;   // "it did not answer"
  std::string advice;  // A sentence, if credentials are at fault, so that a retry would fail too.
};

// One TLS handshake that presents nothing, made after gRPC's has failed: gRPC does not say why. It
// runs on a thread of its own, so no call here waits for the network. A Search owns it, and polls
// it.
class Handshake {
 public:
  // `ip` is numeric, and `name` is what its certificate should be for.
  Handshake(const Address& ip, const std::string& name, const Secrets& secrets);
  ~Handshake();

  // Returns whether it has ended, and is not to be polled again. It sets `finding` only if it is
  // certain what is wrong: a reset or a silence proves nothing.
  bool Poll(std::optional<Trouble>& finding);

 private:
  const std::chrono::steady_clock::time_point deadline_;
  const Descriptor socket_;
  std::future<std::optional<Trouble>> finding_;  // Joins the thread, before the socket is closed.
};

}  // namespace gradcoord::client
