#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "../src/secrets.h"
#include "gradcoord/core/address.h"

namespace gradcoord::client {

// Why a coordinator was not reached.
struct Trouble {
  std::string cause;   // "it did not answer"
  std::string advice;  // A sentence, if credentials are at fault, so that a retry would fail too.
};

// One TLS handshake that presents nothing, made after gRPC's has failed: gRPC does not say why. It
// never blocks. A Search owns it, and polls it.
class Handshake {
 public:
  // `ip` is numeric, and `name` is what its certificate should be for.
  Handshake(const Address& ip, std::string name, const Secrets& secrets);
  ~Handshake();

  // Goes on as far as it can, and returns whether it has ended.
  bool Poll();

  // Once it has ended: what is wrong, if that is certain. A reset or a silence proves nothing.
  const std::optional<Trouble>& finding() const { return finding_; }

 private:
  struct Connection;

  bool Exchange();
  std::optional<Trouble> Judge() const;

  std::string name_;
  std::string ca_;
  std::chrono::steady_clock::time_point deadline_;
  std::unique_ptr<Connection> connection_;  // Null once it has ended.
  std::optional<Trouble> finding_;
};

}  // namespace gradcoord::client
