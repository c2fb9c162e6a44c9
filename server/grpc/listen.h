#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/core/address.h"
#include "gradcoord/core/descriptor.h"

namespace gradcoord::server {

// Listening sockets, and a thread that accepts from them. gRPC's own listener does not say why it
// cannot bind, and stops accepting for good the first time that descriptors run out. The server
// owns it, and calls it from one thread at a time.
class Listener {
 public:
  // Takes over a connected, non-blocking socket.
  using Handler = std::function<void(int listening, int connected)>;

  // Binds every address of HOST:PORT that is this machine's. An error starts "cannot VERB".
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(const std::string& verb,
                                                        const std::string& text);

  // Stops accepting, and waits for a handler that is running.
  ~Listener();

  // With the port that was bound.
  const Address& address() const { return address_; }

  // What ServerOptions::advertise comes to.
  absl::StatusOr<std::string> Advertised(const std::string& given) const;

  // Calls `handler` on the listener's thread, for each connection. Call it once.
  void Start(const Handler& handler);

 private:
  explicit Listener(Address address);

  void Run(const Handler& handler);

  Address address_;
  const Descriptor stop_;  // An eventfd.
  std::vector<Descriptor> sockets_;
  std::jthread thread_;  // Last, so that it is joined before the sockets close.
};

}  // namespace gradcoord::server
