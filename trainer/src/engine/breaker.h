#pragma once

#include <gloo/transport/context.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

namespace gradcoord::trainer {

// Breaks Gloo's connections, so that every call blocked on one throws. It trips on a stop request,
// when connecting takes too long, and when it is destroyed. Closing a connection waits for Gloo's
// event loop, so the breaker has a thread of its own and a stop request returns at once. The Engine
// owns it, and any thread may call it.
class Breaker {
 public:
  Breaker(const std::stop_token& failure, std::chrono::milliseconds connect_timeout);
  ~Breaker();

  // Takes a mesh whose pairs all exist. False if the breaker has already tripped.
  bool Guard(std::shared_ptr<gloo::transport::Context> mesh);

  // Lifts the time limit.
  void Connected();

 private:
  void Trip();
  void Watch(std::chrono::milliseconds connect_timeout);

  std::mutex mutex_;
  std::condition_variable changed_;
  bool connected_ = false;
  bool tripped_ = false;
  std::vector<std::shared_ptr<gloo::transport::Context>> meshes_;  // Fixed once tripped.

  std::stop_callback<std::function<void()>> on_failure_;
  std::thread watcher_;
};

}  // namespace gradcoord::trainer
