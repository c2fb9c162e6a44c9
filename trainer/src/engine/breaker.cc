#include "engine/breaker.h"

#include <gloo/common/error.h>

#include <utility>

namespace gradcoord::trainer {
namespace {

// Gloo has no call for this, and closing a pair wakes nobody. But when a wait on an unbound buffer
// times out it fails every pair of the mesh, so this waits for a message that nobody sends.
void Break(gloo::transport::Context& mesh) {
  char unused = 0;
  try {
    mesh.createUnboundBuffer(&unused, sizeof unused)->waitRecv(std::chrono::milliseconds(1));
  } catch (const gloo::IoException&) {
    // The timeout that was asked for.
  }
}

}  // namespace

Breaker::Breaker(const std::stop_token& failure, std::chrono::milliseconds connect_timeout)
    : on_failure_(failure, [this] { Trip(); }), watcher_(&Breaker::Watch, this, connect_timeout) {}

Breaker::~Breaker() {
  Trip();
  watcher_.join();
}

bool Breaker::Guard(std::shared_ptr<gloo::transport::Context> mesh) {
  const std::lock_guard lock(mutex_);
  if (!tripped_) meshes_.push_back(std::move(mesh));
  return !tripped_;
}

void Breaker::Connected() {
  const std::lock_guard lock(mutex_);
  connected_ = true;
}

void Breaker::Trip() {
  const std::lock_guard lock(mutex_);
  tripped_ = true;
  changed_.notify_one();
}

void Breaker::Watch(std::chrono::milliseconds connect_timeout) {
  const auto tripped = [this] { return tripped_; };
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, connect_timeout, tripped);
  if (connected_) changed_.wait(lock, tripped);
  tripped_ = true;
  lock.unlock();
  for (const auto& mesh : meshes_) Break(*mesh);
}

}  // namespace gradcoord::trainer
