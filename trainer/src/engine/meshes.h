#pragma once

#include <gloo/context.h>
#include <gloo/transport/device.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "engine/engine.h"

namespace gradcoord::trainer {

// A rank's Gloo connections. They are broken, so that every call blocked on one throws, on the
// options' stop request, when connecting takes too long, and when this is destroyed. Closing a
// connection waits for Gloo's event loop, so a thread of its own does that, and a stop request
// returns at once. The Engine owns it, and calls it on the main thread. Calls throw, as Gloo's do.
class Meshes {
 public:
  explicit Meshes(const EngineOptions& options);

  // Connects this rank to each of the others that give the same `name`.
  std::shared_ptr<gloo::Context> Connect(const std::string& name, int rank, int size,
                                         const KeyStore& keys);

  // Lifts the time limit.
  void Connected() { connected_ = true; }

 private:
  class Rendezvous;

  void BreakWhenStopped(const std::stop_token& stop, std::chrono::milliseconds connect_timeout);

  const std::shared_ptr<gloo::transport::Device> device_;
  std::atomic<bool> connected_ = false;

  std::mutex mutex_;
  bool broken_ = false;
  std::vector<std::shared_ptr<gloo::transport::Context>> transports_;  // Fixed once broken.

  std::jthread breaker_;
  std::stop_callback<std::function<void()>> on_failure_;
};

}  // namespace gradcoord::trainer
